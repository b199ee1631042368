# The line that `seedline demo` runs. Copy it to try other speeds, belts and seeds with `seedline run`.
version: 1
camera:
  driver: simulated
  fps: 100
  across_px: 960
  along_px: 540
belt:
  direction: down
  mm_per_px: 0.1
  speed_mm_s: 1550
ejector:
  driver: simulated
  valves: 24
  pitch_mm: 4.0
  distance_mm: 140.0
  response_ms: 1.0
supervisor:
  spin_up_s: 0.1
  drain_s: 0.1
simulation:
  speed_mm_s: 1500  # 3% slower than the profile says, which the sorter finds out
  seeds_per_s: 600
  off_share: 0.1
