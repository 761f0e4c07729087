# fmt: off  # SHIM
# isort: off  # SHIM
from vitpe.training.comparison import COMPARISON_FILES as FILES  # noqa: F401  # SHIM
from vitpe.training.comparison import describe_winners as verdict  # noqa: F401  # SHIM
from vitpe.training.comparison import print_comparison as print_comparison  # SHIM
from vitpe.training.comparison import write_comparison as write_comparison  # SHIM
