# A tray station with both sensors, on one Modbus TCP I/O module.
# docs/tray.md explains the carrier's keys, and docs/speckle.md and docs/heat-damage.md the sensors'.
version: 1
carrier:
  driver: modbus
  host: 192.168.1.20
  gate_at: 60
  # Coils. Each must be safe without power.
  step: 0
  feeder: 1
  gate: 2
  speckle_laser: 3
  ultrasound_laser: 4
  green: 5
  amber: 6
  red: 7
  # Discrete inputs, and the input register that counts the carrier's index pulses.
  emergency_stop_ok: 0
  interlock_closed: 1
  gate_at_reject: 2
  bin_full: 3
  step_count: 0
  # Turn the module's watchdog on, here or in its own settings: see docs/valves.md.
  startup_writes: []
speckle:
  at: 4
  rows: 5
  columns: 10
  settle_s: 2
  camera: {driver: genicam, fps: 30, exposure_ms: 10, gain: 0, width_px: 1280, height_px: 960}
ultrasound:
  at: 56
  camera: {driver: v4l2, device: /dev/video0, fps: 30}
  oscilloscope: {driver: visa, resource: "TCPIP::192.168.1.21::5025::SOCKET"}
