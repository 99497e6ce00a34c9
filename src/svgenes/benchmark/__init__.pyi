from ._run import run as run
from ._summary import summarise as summarise
