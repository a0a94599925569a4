"""Carries out one thread's share of an instruction and its fellows."""

import math

from sb3_td3x.engines.compiled.kernels import arithmetic, elementwise, passes, patches
from sb3_td3x.engines.compiled.kernels.memory import floats, kernel, portion, unpack
from sb3_td3x.engines.compiled.kernels.records import INSTRUCTION, PARAMETER, Op, instruction_at, parameter_at

INSTRUCTION_BYTES, PARAMETER_BYTES = INSTRUCTION.itemsize, PARAMETER.itemsize
ARGUMENTS_AT = INSTRUCTION["arguments"].base.itemsize * 3


@kernel
def run_share(address: int, share: int, shares: int) -> bool:
    """A share is whole instructions where they divide evenly, and otherwise parts of them. False if one failed."""
    first = instruction_at(address)
    op, parts = first.op, shares // math.gcd(shares, first.fellows)
    jobs = first.fellows * parts // shares
    for job in range(share * jobs, (share + 1) * jobs):
        fellow, part = divmod(job, parts)
        arguments = address + fellow * INSTRUCTION_BYTES + ARGUMENTS_AT
        if op == Op.MAP:
            arithmetic.map_values(arguments, part, parts)
        elif op == Op.COPY:
            arithmetic.copy(arguments, part, parts)
        elif op == Op.REDUCE:
            arithmetic.reduce(arguments)
        elif op == Op.NORMALIZE:
            arithmetic.normalize(arguments, part, parts)
        elif op == Op.INDEX:
            return arithmetic.index(arguments)
        elif op == Op.FORWARD:
            passes.forward(arguments, part, parts)
        elif op == Op.BACKWARD:
            passes.backward(arguments, part, parts)
        elif op == Op.STEP:
            passes.step(arguments, part, parts)
        elif op == Op.MOVE_LAYERS:
            passes.move_layers(arguments, part, parts)
        elif Op.CONVOLVE <= op <= Op.CORRELATE:
            patches.convolve(op, arguments, part, parts)
        elif op == Op.COUNT_STEPS:  # This precedes the shares of a step, which all read the counts.
            parameters, count = unpack(arguments, 2)
            for index in range(count):
                floats(parameter_at(parameters + index * PARAMETER_BYTES).step)[0] += 1
        else:
            record, tau = unpack(arguments, 2)
            parameter = parameter_at(record)
            begin, end = portion(parameter.size, passes.UNIT_GROUP, part, parts)
            if op == Op.ADAM:
                elementwise.adam(parameter, begin, end)
            else:
                elementwise.polyak(parameter, begin, end, tau)
    return True
