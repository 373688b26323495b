"""How the store asks for plans, and for the memory that a model's description takes."""

from restride.manifest.write import Plan
from restride.pipeline.describe import Description, plan_model
from restride.v1.pack_pb2 import PackOptions


class Planner:
    """Plans in the caller's thread, with no bound. A server has its own, which keeps within its memory."""

    def reserve(self, description_bytes: int) -> None:
        """Comes before a stored description of this length is read. It raises if there is no room for that."""

    def plan(self, model: Description, options: PackOptions) -> Plan:
        return plan_model(model, options)
