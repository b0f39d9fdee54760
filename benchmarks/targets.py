"""Prints each figure beside its target, and remembers a miss."""


class Targets:
    exit_status = 0

    def holds(self, name, is_met):
        print(f"{name}: {'met' if is_met else 'MISSED'}", flush=True)
        self.exit_status |= not is_met

    def at_least(self, name, value, target):
        self.holds(f"{name}: {value:.4g}, at least {target:.4g}", value >= target)

    def at_most(self, name, value, target):
        self.holds(f"{name}: {value:.4g}, at most {target:.4g}", value <= target)
