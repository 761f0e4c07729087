# fmt: off  # SHIM
# isort: off  # SHIM
from vitpe.evaluation.report.summary import sweep_plots as sweep_plots  # noqa: F401, E402, E501, RUF100  # SHIM
from vitpe.report.page import legend_label as legend_label  # noqa: F401, E402, E501, RUF100  # SHIM
from vitpe.report.page import line_styles as line_styles  # noqa: F401, E402, E501, RUF100  # SHIM
from vitpe.report.page import set_size_ticks as label_sizes  # noqa: F401, E402, E501, RUF100  # SHIM
