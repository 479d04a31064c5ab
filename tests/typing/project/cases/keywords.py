import torch

from declop import Op


class Right(Op, namespace="cases", random=True, autocast=torch.half, tags=[torch.Tag.pointwise]):
    pass


class WrongValue(Op, autocast="half"):  # error: ty
    pass


class WrongName(Op, mutates_args=()):  # error: ty
    pass
