"""The measurements of docs/performance.md. They need the train and peers extras.

`python -m benchmarks` compares Seedline's speed with other implementations of the same tasks.
`python -m benchmarks.headline` measures sorting accuracy, speed and latency on a directory of class photographs.
"""
