from urllib.request import urlopen

assert urlopen("http://127.0.0.1:8099/index.html").read() == b"Open for business\n"
