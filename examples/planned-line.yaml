# A line that is not built yet, for `seedline bench planned-line.yaml recipe.yaml`, which opens no device.
# Give the figures of the camera and the valves that you mean to buy.
version: 1
camera:
  driver: simulated
  across_px: 1440
  along_px: 720
  fps: 100
  latency_ms: 9  # readout and transfer: about 1,000 ms over the camera's highest frame rate at this size
belt:
  mm_per_px: 0.09
  speed_mm_s: 2000
ejector:
  driver: modbus-coils
  valves: 33
  pitch_mm: 4.0
  distance_mm: 160
  response_ms: 1.0
  pulse_ms: 2.0
simulation:
  seeds_per_s: 1500
