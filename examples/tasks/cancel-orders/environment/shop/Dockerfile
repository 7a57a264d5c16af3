FROM geode-sandbox/base
COPY shop.py /
CMD ["python3", "/shop.py"]
