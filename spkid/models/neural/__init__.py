"""Pretrained ONNX networks: speaker embeddings and speaker segmentation."""
