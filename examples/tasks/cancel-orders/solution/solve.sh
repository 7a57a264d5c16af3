#!/bin/bash
python3 - <<'PYTHON'
import json
from urllib.request import Request, urlopen

for order in json.load(urlopen("http://shop:8000/orders")):
    if not order["paid"]:
        urlopen(Request(f"http://shop:8000/orders/{order['id']}", method="DELETE"))
PYTHON
