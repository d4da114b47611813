# On top of compose.yaml: the worker and the trainer each take a GPU.
services:
  worker:
    image: &image ${CUDA_IMAGE:-rollcage:0.1.0-cuda}
    build: { context: .., dockerfile: deploy/Containerfile, target: cuda }
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, capabilities: [gpu], device_ids: ["${WORKER_GPU:-0}"] }]
  trainer:
    image: *image
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, capabilities: [gpu], device_ids: ["${TRAINER_GPU:-1}"] }]
