import json
from urllib.request import urlopen

assert [order["id"] for order in json.load(urlopen("http://shop:8000/orders"))] == ["1", "3"]
