# The station that `seedline demo --tray` runs. Copy it to try other lots with `seedline run`.
version: 1
carrier:
  driver: simulated
  gate_at: 18
  step_ms: 40
  gate_ms: 20
  fall_ms: 20
speckle:
  at: 2
  camera: {driver: simulated, fps: 30}
  rows: 3
  columns: 4
  settle_s: 0.2
  retries: 2
  noise_floor: 0.8
  tray_level: 12
ultrasound:
  at: 15
  camera: {driver: simulated}
  oscilloscope: {driver: simulated}
simulation:
  seeds: null
  seconds: 20
