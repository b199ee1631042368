# A production machine: a GigE camera, 64 air valves on a timed controller, and an I/O module.
# The geometry is an estimate. `seedline calibrate` measures it, and captures the image of the empty belt.
version: 1
camera:
  driver: genicam
  producer: /opt/camera/producer.cti
  fps: 100
  exposure_ms: 0.04
belt:
  direction: down
  mm_per_px: 0.1
  speed_mm_s: 2500
  empty_image: bare-belt.png
ejector:
  driver: modbus-timed
  host: 192.0.2.10
  valves: 64
  pitch_mm: 4.0
  distance_mm: 200
  response_ms: 1.0
io:
  host: 192.0.2.11
  feeder: 0
  belt: 1
  diverter: 2
  green: 3
  amber: 4
  red: 5
  emergency_stop_ok: 0
  air_ok: 1
  bin_full: {address: 2, inverted: true}  # so that a broken wire reads as full
  feed_rate: {address: 0, working_value: 2000}
  encoder: {address: 0, mm_per_count: 0.2}
  # The module lets go of its outputs after 200 ms of silence. These are a Beckhoff BK9000's registers.
  startup_writes:
    - {address: 0x1121, value: 0xBECF}
    - {address: 0x1121, value: 0xAFFE}
    - {address: 0x1120, value: 200}
inference:
  runtime: tensorrt
plc:
  port: 5502
metrics:
  port: 9410
