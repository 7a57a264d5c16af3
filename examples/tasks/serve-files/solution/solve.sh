#!/bin/bash
python3 -m http.server 8099 --bind 127.0.0.1 --directory /srv/site &
until curl -sf http://127.0.0.1:8099/; do sleep 0.05; done
