from ._methods import methods as methods
from ._recommend import recommend as recommend
from ._results import results as results
from ._top import top as top
