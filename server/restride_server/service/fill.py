"""The handlers of FillInputs and FillParameters."""

from restride.errors import Error
from restride.v1.fill_pb2 import FillInputsRequest, FillInputsResponse, FillParametersRequest, FillParametersResponse
from restride_server.service.job import Job


def fill_inputs(request: FillInputsRequest) -> Job[FillInputsResponse]:
    raise Error("UNIMPLEMENTED", "this build has no fillers.", "UNIMPLEMENTED")


def fill_parameters(request: FillParametersRequest) -> Job[FillParametersResponse]:
    raise Error("UNIMPLEMENTED", "this build has no fillers.", "UNIMPLEMENTED")
