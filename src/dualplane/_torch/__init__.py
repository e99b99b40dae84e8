"""Every use of torch's private API, so that a new torch release has one folder to be checked against."""

from dualplane._torch.agent import *
from dualplane._torch.autograd import *
from dualplane._torch.backend import *
from dualplane._torch.compiler import *
from dualplane._torch.data import *
from dualplane._torch.ddp import *
from dualplane._torch.groups import *
from dualplane._torch.modules import *
from dualplane._torch.tensors import *
