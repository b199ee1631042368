"""Where the product goes, given which of the feeder, the belt and the diverter this machine can switch."""

from dataclasses import dataclass

from seedline.edge.settings.services import SupervisorSettings
from seedline.edge.supervision.state_machine import AT_REST_STATES, ENDING_STATES, SupervisorConfig, SupervisorState
from seedline.hardware.line_io import LineIO, LineOutputs

_DRAIN_MARGIN_S = 0.1  # added to the drain time, for the last pulses to fire
_ENCODER_AVERAGING_S = 0.4
_FAULT_TIMEOUT_WITHOUT_FEEDER_S = 3.0  # a machine that cannot stop its feeder does not wait long for a fault to clear


@dataclass(frozen=True, slots=True)
class Conveyor:
    """The outputs that a machine has for controlling the product flow, and its belt's spin-up time."""

    has_feeder: bool
    has_belt: bool
    has_diverter: bool
    spin_up_s: float

    @classmethod
    def from_line_io(cls, io: LineIO | None, settings: SupervisorSettings) -> "Conveyor":
        """Describe the conveyor that the wiring of `io` controls."""
        coils = io.wiring.coils if io else {}
        encoder_delay_s = _ENCODER_AVERAGING_S if io and io.wiring.encoder else 0.0
        return cls(
            has_feeder="feeder" in coils,
            has_belt="belt" in coils,
            has_diverter="diverter" in coils,
            spin_up_s=settings.spin_up_s + encoder_delay_s if "belt" in coils else 0.0,
        )

    def build_supervisor_config(self, settings: SupervisorSettings, transit_time_s: float) -> SupervisorConfig:
        """Return the state machine's timing for a belt that seeds cross in `transit_time_s`."""
        drain_s = 1.5 * transit_time_s + _DRAIN_MARGIN_S
        fault_timeout_s = settings.hold_timeout_s
        if self.has_feeder:
            drain_s += settings.drain_s
        else:
            fault_timeout_s = min(fault_timeout_s, _FAULT_TIMEOUT_WITHOUT_FEEDER_S)
        # Seed that a fault left on the belt is run into the reject bin before the diverter opens.
        purge_s = drain_s if self.has_diverter and self.has_feeder else 0.0
        return SupervisorConfig(
            spin_up_s=self.spin_up_s + purge_s,
            drain_s=drain_s,
            has_diverter=self.has_diverter,
            max_fault_count=settings.recurring_faults,
            fault_window_s=settings.recurring_within_s,
            fault_timeout_s=fault_timeout_s,
        )

    @property
    def can_stop_product(self) -> bool:
        """Whether the machine can keep seed from reaching the accept bin."""
        return self.has_feeder or self.has_diverter

    def is_moving(self, state: SupervisorState, outputs: LineOutputs) -> bool:
        """Return whether the belt runs. A belt without an output is assumed to run unless the machine is at rest."""
        return outputs.belt if self.has_belt else state.state not in AT_REST_STATES

    def is_sorting(self, state: SupervisorState, outputs: LineOutputs) -> bool:
        """Return whether frames should be sorted.

        If nothing can stop the product, the belt never drains, so a stop only waits for the last pulses.
        """
        return self.is_moving(state, outputs) and (self.can_stop_product or state.state not in ENDING_STATES)

    def reaches_accept_bin(self, state: SupervisorState, outputs: LineOutputs) -> bool:
        """Return whether seed may be flowing into the accept bin."""
        is_loaded = not (self.has_feeder and state.is_belt_empty)
        return is_loaded and self.is_moving(state, outputs) and (outputs.diverter or not self.has_diverter)
