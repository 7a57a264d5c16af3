from runpy import run_path

assert run_path("/app/slug.py")["slug"]("Crème brûlée, 2") == "creme-brulee-2"
