"""Loads the compiled library, and declares the C interface of csrc/library.cpp."""

import ctypes
from ctypes import c_bool, c_char_p, c_double, c_int, c_size_t, c_void_p
from pathlib import Path

RaceListener = ctypes.CFUNCTYPE(None, c_char_p, c_char_p)
WaitListener = ctypes.CFUNCTYPE(None, c_char_p, c_bool)
CopyListener = ctypes.CFUNCTYPE(None, c_char_p, c_char_p, c_size_t)

# The type of each function's result, and then those of its arguments.
_SIGNATURES = {
    "sim_max_devices": [c_int],
    "sim_device_capacity": [c_size_t],
    "sim_install": [None, c_int],
    "sim_add_strict_operator": [None, c_char_p],
    "sim_listen": [None, c_void_p, c_void_p, c_void_p],
    "sim_mark_bad_fork": [None],
    "sim_hand_out_default_generators": [None, c_bool],
    "sim_set_sync_debug_mode": [None, c_int],
    "sim_get_sync_debug_mode": [c_int],
    "sim_resize_storage": [c_char_p, c_void_p, c_size_t],
    "sim_device_work": [None, c_double],
    "sim_host_work": [None, c_double],
    "sim_now": [c_double],
    "sim_check_pending_copies": [None],
}


def load(path: Path) -> ctypes.CDLL:
    """torch must have been imported, since that loads the libraries which this one is linked to."""
    library = ctypes.CDLL(str(path))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library
