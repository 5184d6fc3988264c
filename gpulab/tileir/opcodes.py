"""How each op is laid out in version 13.5 of the bytecode.

A layout is a list of fields, in the order in which they are written:

    T, Ts        one result type; a counted list of them
    [a,b]        a word of flags, lowest bit first
    name         an attribute, of the kind that ATTRIBUTES gives it
    %x, %x*      one operand; a counted list of them
    name?, %x?   present only if the flag of that name is set
    {}           a counted list of regions
"""

ENUMS = {
    "rounding": ("even", "zero", "down", "up", "approx", "full", "zero", "away"),
    "predicate": ("eq", "ne", "lt", "le", "gt", "ge"),
    "order": ("weak", "relaxed", "acquire", "release", "acq_rel"),
    "scope": ("block", "device", "system"),
    "mode": ("and", "or", "xor", "add", "addf", "max", "min", "umax", "umin", "xchg"),
}

ATTRIBUTES = {
    **dict.fromkeys(ENUMS, "enum"),
    **dict.fromkeys(("signed", "signed_rhs", "ordered", "reverse"), "bool"),
    **dict.fromkeys(("overflow", "axis"), "int"),
    "text": "string",
    "value": "constant",
    "permutation": "int32s",
    "inbounds": "bools",
    "identities": "array",
    "assumption": "tagged",
    "hints": "dictionary",
}

_UNARY = "T %x"
_BINARY = "T %x %y"
_ROUNDED = "T [ftz] rounding %x %y"
_WRAPPING = "T overflow %x %y"
_SIGNED = "T signed %x %y"
_EXIT = "Ts %values*"
_VIEW_ACCESS = "Ts [scope,hints,token] order scope? hints? inbounds"

LAYOUTS: dict[int, tuple[str, str]] = {
    0: ("absf", _UNARY),
    1: ("absi", _UNARY),
    2: ("addf", _ROUNDED),
    3: ("addi", _WRAPPING),
    4: ("andi", _BINARY),
    5: ("assert", "text %x"),
    6: ("assume", "T assumption %x"),
    7: ("atomic_cas_tko", "T T [mask,token] order scope %pointer %expected %value %mask? %token?"),
    8: ("atomic_rmw_tko", "T T [mask,token] order scope mode %pointer %value %mask? %token?"),
    9: ("bitcast", _UNARY),
    10: ("break", _EXIT),
    11: ("broadcast", _UNARY),
    12: ("cat", "T axis %x %y"),
    13: ("ceil", _UNARY),
    14: ("cmpf", "T predicate ordered %x %y"),
    15: ("cmpi", "T predicate signed %x %y"),
    16: ("constant", "T value"),
    17: ("continue", _EXIT),
    18: ("cos", _UNARY),
    19: ("cosh", _UNARY),
    20: ("divf", _ROUNDED),
    21: ("divi", "T signed rounding %x %y"),
    23: ("exp", "T rounding %x"),
    24: ("exp2", "T [ftz] %x"),
    37: ("exti", "T signed %x"),
    38: ("extract", "Ts %values*"),
    39: ("floor", _UNARY),
    40: ("fma", "T [ftz] rounding %x %y %z"),
    41: ("for", "Ts [unsigned] %values* {}"),
    42: ("ftof", "T rounding %x"),
    43: ("ftoi", "T [saturating] signed rounding %x"),
    45: ("get_index_space_shape", "Ts %view"),
    46: ("get_num_tile_blocks", "T T T"),
    48: ("get_tile_block_id", "T T T"),
    50: ("if", "Ts %condition {}"),
    51: ("int_to_ptr", _UNARY),
    58: ("iota", "T"),
    59: ("itof", "T signed rounding %x"),
    60: ("join_tokens", "Ts %token*"),
    61: (
        "load_ptr_tko",
        "T T [scope,hints,mask,padding,token] order scope? hints? "
        "%pointer %mask? %padding? %token?",
    ),
    62: ("load_view_tko", f"{_VIEW_ACCESS} %view %index* %token?"),
    63: ("log", _UNARY),
    64: ("log2", _UNARY),
    65: ("loop", "Ts %values* {}"),
    66: ("make_partition_view", "T %view"),
    67: ("make_tensor_view", "Ts %pointer %shape* %strides*"),
    68: ("make_token", "T"),
    69: ("maxf", "T [propagate_nan,ftz] %x %y"),
    70: ("maxi", _SIGNED),
    71: ("minf", "T [propagate_nan,ftz] %x %y"),
    72: ("mini", _SIGNED),
    73: ("mmaf", "T [fast] %x %y %acc"),
    74: ("mmai", "T signed signed_rhs %x %y %acc"),
    76: ("mulf", _ROUNDED),
    78: ("muli", _WRAPPING),
    79: ("negf", _UNARY),
    80: ("negi", "T overflow %x"),
    81: ("offset", _BINARY),
    82: ("ori", _BINARY),
    83: ("permute", "T permutation %x"),
    84: ("fpowf", _BINARY),
    85: ("print_tko", "Ts [token] text %values* %token?"),
    88: ("reduce", "Ts axis identities %values* {}"),
    89: ("remf", _BINARY),
    90: ("remi", _SIGNED),
    91: ("reshape", _UNARY),
    92: ("return", _EXIT),
    93: ("rsqrt", "T [ftz] %x"),
    94: ("scan", "Ts axis reverse identities %values* {}"),
    95: ("select", "T %condition %x %y"),
    96: ("shli", _WRAPPING),
    97: ("shri", _SIGNED),
    98: ("sin", _UNARY),
    99: ("sinh", _UNARY),
    100: ("sqrt", "T [ftz] rounding %x"),
    101: (
        "store_ptr_tko",
        "T [scope,hints,mask,token] order scope? hints? %pointer %value %mask? %token?",
    ),
    102: ("store_view_tko", f"{_VIEW_ACCESS} %value %view %index* %token?"),
    103: ("subf", _ROUNDED),
    104: ("subi", _WRAPPING),
    105: ("tan", _UNARY),
    106: ("tanh", "T rounding %x"),
    107: ("trunci", "T overflow %x"),
    108: ("xori", _BINARY),
    109: ("yield", _EXIT),
    110: ("atan2", _BINARY),
    111: ("pack", _UNARY),
    112: ("unpack", _UNARY),
    114: ("mmaf_scaled", "T %x %y %acc %x_scale %y_scale"),
    115: ("make_gather_scatter_view", "T %view"),
    116: ("make_strided_view", "T %view"),
    117: (
        "atomic_red_view_tko",
        "Ts [token] order scope mode inbounds %view %index* %value %token?",
    ),
    118: ("insert", "Ts %values*"),
    119: ("gdc_launch_dependents_tko", "T [token] %token?"),
    120: ("gdc_wait_tko", "T [token] %token?"),
    121: ("fpowi", _BINARY),
}

_SEVERAL_GPUS = "it reaches the memory of several GPUs"
_UNUSED = "cuTile doesn't emit it"

# The format's other ops, each with the reason why gpulab doesn't read it.
REFUSED: dict[int, tuple[str, str]] = {
    22: ("entry", _UNUSED),
    44: ("get_global", _UNUSED),
    47: ("get_tensor_shape", _UNUSED),
    49: ("global", _UNUSED),
    75: ("module", _UNUSED),
    77: ("mulhii", _UNUSED),
    86: ("ptr_to_int", _UNUSED),
    87: ("ptr_to_ptr", _SEVERAL_GPUS),
    113: ("alloca", _UNUSED),
    122: ("memory_fence_alias_tko", _UNUSED),
    123: ("multimem_load_reduce_view_tko", _SEVERAL_GPUS),
    124: ("multimem_reduce_view_tko", _SEVERAL_GPUS),
    125: ("multimem_store_view_tko", _SEVERAL_GPUS),
    126: ("erf", _UNUSED),
    127: ("erfc", _UNUSED),
    16386: ("preview_call", "it calls a library of GPU code"),
}
