"""The pages that have figures. Each module has `figures`, and may have `PARTS` and `PLOTS`."""

from ..accuracy import page as accuracy
from ..gpu import page as gpu
from ..method import page as method
from ..performance import page as performance
from ..prediction import page as prediction
from ..reproduction import page as reproduction
from ..validity import page as validity

# The longest cases come first, so that the cores finish together.
PAGES = (reproduction, prediction, accuracy, method, validity, performance, gpu)
PARTS = {name: part for page in PAGES for name, part in getattr(page, "PARTS", {}).items()}
PLOTS = {name: plot for page in PAGES for name, plot in getattr(page, "PLOTS", {}).items()}
SLOW_PARTS = tuple(reproduction.PARTS)
