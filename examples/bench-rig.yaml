# A bench rig: a USB camera over a slow belt, and four flaps on a USB relay board.
# The geometry is a guess. `seedline calibrate` measures it.
version: 1
camera:
  driver: v4l2
  device: /dev/video0
  fps: 30
  width_px: 1280
  height_px: 720
  exposure_ms: 1.0
belt:
  direction: down
  mm_per_px: 0.08
  speed_mm_s: 100
ejector:
  driver: serial-relay
  device: /dev/ttyUSB0
  valves: 4
  pitch_mm: 26
  distance_mm: 120
  response_ms: 30
  pulse_ms: 120
