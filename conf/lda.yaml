description: MAP supervectors with NAP, and one linear discriminant for each speaker
extends: kfd
kfd:
  kernel: linear
