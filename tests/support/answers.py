# fmt: off  # SHIM
# isort: off  # SHIM
from tests.support.predictions import CLASS_NAMES as NAMES  # noqa: F401  # SHIM
from tests.support.predictions import HF_FAMILIES as FAMILIES  # noqa: F401  # SHIM
from tests.support.predictions import HF_TEXT_CONFIG as TEXT  # noqa: F401  # SHIM
from tests.support.predictions import HF_VISION_CONFIG as HF  # noqa: F401  # SHIM
from tests.support.predictions import IMAGE_KINDS as ORDINARY  # noqa: F401  # SHIM
from tests.support.predictions import RESIZE_TOLERANCE as RESIZE_TOLERANCE  # SHIM
from tests.support.predictions import assert_same_predictions as assert_same_answers  # noqa: F401  # SHIM
from tests.support.predictions import make_input_sensitive as sharpen  # noqa: F401  # SHIM
from tests.support.predictions import predict_with_card as card_answers  # noqa: F401  # SHIM
from tests.support.predictions import predict_with_cli as predicted  # noqa: F401  # SHIM
from tests.support.predictions import predict_with_pipeline as pipeline_answers  # noqa: F401  # SHIM
from tests.support.predictions import random_hf_classifier as draw_classifier  # noqa: F401  # SHIM
from tests.support.predictions import random_image_processor as draw_processor  # noqa: F401  # SHIM
from tests.support.predictions import random_smooth_image as draw_shades  # noqa: F401  # SHIM
from tests.support.predictions import run_card as run_card  # SHIM
from tests.support.predictions import write_images_for_processor as draw_files_for  # noqa: F401  # SHIM
from tests.support.predictions import write_random_images as draw_ordinary_files  # noqa: F401  # SHIM
from tests.support.predictions import write_random_tiffs as draw_tiffs  # noqa: F401  # SHIM
