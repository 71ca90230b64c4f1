# The engines to scrape: the address of each one's --metrics-port.
- targets: ["127.0.0.1:9108"]
