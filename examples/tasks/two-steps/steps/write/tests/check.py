from runpy import run_path

assert run_path("/app/slug.py")["slug"]("Hello, World 2!") == "hello-world-2"
