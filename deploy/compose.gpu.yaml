# Adds a GPU to compose.yaml. The host needs the NVIDIA Container Toolkit.
services:
  engine:
    build:
      args: {TORCH: cu132}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
