services:
  main:
    depends_on:
      shop:
        condition: service_healthy
  shop:
    build: ./shop
    healthcheck:
      test: [CMD, curl, -sf, "http://127.0.0.1:8000/orders"]
      interval: 1s
      retries: 30
