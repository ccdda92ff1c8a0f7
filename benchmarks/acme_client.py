"""The shim without which Acme's adders do not run on Reverb 0.14."""

import reverb


class AcmeClient(reverb.Client):
    """Drops `get_signature_timeout_ms`, which the adders pass and Reverb has removed."""

    def trajectory_writer(
        self, num_keep_alive_refs: int, *, get_signature_timeout_ms: int
    ) -> reverb.TrajectoryWriter:
        return super().trajectory_writer(num_keep_alive_refs)
