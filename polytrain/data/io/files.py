from polytrain.data.io.images import IMAGE_SUFFIXES as IMAGE_SUFFIXES  # MOVED
from polytrain.data.io.images import read_bands as read_bands  # MOVED
from polytrain.data.io.images import read_image as read_image  # MOVED
from polytrain.data.listing.folders import SHEET_ENDING as SHEET_ENDING  # MOVED
from polytrain.data.listing.folders import SHEET_MAKER as SHEET_MAKER  # MOVED
from polytrain.data.listing.folders import data_files as data_files  # MOVED
from polytrain.data.listing.folders import find_files as find_files  # MOVED
from polytrain.data.listing.folders import is_sheet as is_sheet  # MOVED
