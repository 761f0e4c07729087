# fmt: off  # SHIM
# isort: off  # SHIM
from vitpe.analysis.summary import print_profile as print_profile  # SHIM
from vitpe.analysis.summary import verdict as verdict  # SHIM
