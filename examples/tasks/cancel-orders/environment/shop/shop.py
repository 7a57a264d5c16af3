import json
from http.server import BaseHTTPRequestHandler, HTTPServer

PAID = {"1": True, "2": False, "3": True, "4": False}


class Shop(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, [{"id": order, "paid": paid} for order, paid in PAID.items()])

    def do_DELETE(self):
        was_there = PAID.pop(self.path.removeprefix("/orders/"), None) is not None
        self.answer(200 if was_there else 404, {"cancelled": was_there})

    def answer(self, status, value):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())


HTTPServer(("", 8000), Shop).serve_forever()
