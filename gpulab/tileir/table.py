"""The table of ops: what each one means, and how version 13.5 of the bytecode lays it out.

A layout is a list of fields, in the order in which they are written:

    T, Ts        one result type; a counted list of them
    [a,b]        a word of flags, lowest bit first
    name         an attribute, of the kind that ATTRIBUTES gives it
    %x, %x*      one operand; a counted list of them
    name?, %x?   present only if the flag of that name is set
    {}           a counted list of regions
"""

from gpulab.tileir.kinds import MAX, MIN, PRODUCT, SUM, Kind, OpInfo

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
    "value": "bytes",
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

OPS = {
    "constant": OpInfo(16, "T value", Kind.CONSTANT),
    "iota": OpInfo(58, "T", Kind.IOTA),
    "get_tile_block_id": OpInfo(48, "T T T", Kind.GRID),
    "get_num_tile_blocks": OpInfo(46, "T T T", Kind.GRID),
    "get_index_space_shape": OpInfo(45, "Ts %view", Kind.TILE_COUNT),
    "addf": OpInfo(2, _ROUNDED, Kind.ARITHMETIC, flops=1, rounds="once", fold=SUM),
    "mulf": OpInfo(76, _ROUNDED, Kind.ARITHMETIC, flops=1, rounds="once", fold=PRODUCT),
    "subf": OpInfo(103, _ROUNDED, Kind.ARITHMETIC, flops=1, rounds="once"),
    "divf": OpInfo(20, _ROUNDED, Kind.ARITHMETIC, flops=1, rounds="once"),
    "sqrt": OpInfo(100, "T [ftz] rounding %x", Kind.ARITHMETIC, flops=1, rounds="once"),
    "fma": OpInfo(40, "T [ftz] rounding %x %y %z", Kind.ARITHMETIC, flops=2, rounds="once"),
    "maxf": OpInfo(69, "T [propagate_nan,ftz] %x %y", Kind.ARITHMETIC, flops=1, fold=MAX),
    "minf": OpInfo(71, "T [propagate_nan,ftz] %x %y", Kind.ARITHMETIC, flops=1, fold=MIN),
    "remf": OpInfo(89, _BINARY, Kind.ARITHMETIC, flops=1),
    "absf": OpInfo(0, _UNARY, Kind.ARITHMETIC),
    "negf": OpInfo(79, _UNARY, Kind.ARITHMETIC),
    "ceil": OpInfo(13, _UNARY, Kind.ARITHMETIC),
    "floor": OpInfo(39, _UNARY, Kind.ARITHMETIC),
    "rsqrt": OpInfo(93, "T [ftz] %x", Kind.ARITHMETIC, flops=1, rounds="roughly"),
    "exp": OpInfo(23, "T rounding %x", Kind.ARITHMETIC, flops=1, rounds="roughly"),
    "exp2": OpInfo(24, "T [ftz] %x", Kind.ARITHMETIC, flops=1, rounds="roughly"),
    "log": OpInfo(63, _UNARY, Kind.ARITHMETIC, flops=1, rounds="roughly"),
    "log2": OpInfo(64, _UNARY, Kind.ARITHMETIC, flops=1, rounds="roughly"),
    "sin": OpInfo(98, _UNARY, Kind.ARITHMETIC, flops=1, rounds="roughly"),
    "cos": OpInfo(18, _UNARY, Kind.ARITHMETIC, flops=1, rounds="roughly"),
    "tan": OpInfo(105, _UNARY, Kind.ARITHMETIC, flops=1, rounds="roughly"),
    "sinh": OpInfo(99, _UNARY, Kind.ARITHMETIC, flops=1, rounds="roughly"),
    "cosh": OpInfo(19, _UNARY, Kind.ARITHMETIC, flops=1, rounds="roughly"),
    "tanh": OpInfo(106, "T rounding %x", Kind.ARITHMETIC, flops=1, rounds="roughly"),
    "atan2": OpInfo(110, _BINARY, Kind.ARITHMETIC, flops=1, rounds="roughly"),
    "fpowf": OpInfo(84, _BINARY, Kind.ARITHMETIC, flops=1, rounds="roughly"),
    "fpowi": OpInfo(121, _BINARY, Kind.ARITHMETIC, flops=1, rounds="roughly"),
    "addi": OpInfo(3, _WRAPPING, Kind.ARITHMETIC, fold=SUM),
    "muli": OpInfo(78, _WRAPPING, Kind.ARITHMETIC, fold=PRODUCT, absorbs=0),
    "maxi": OpInfo(70, _SIGNED, Kind.ARITHMETIC, fold=MAX),
    "mini": OpInfo(72, _SIGNED, Kind.ARITHMETIC, fold=MIN),
    "andi": OpInfo(4, _BINARY, Kind.ARITHMETIC, absorbs=0),
    "ori": OpInfo(82, _BINARY, Kind.ARITHMETIC, absorbs=-1),
    "subi": OpInfo(104, _WRAPPING, Kind.ARITHMETIC),
    "divi": OpInfo(21, "T signed rounding %x %y", Kind.ARITHMETIC),
    "remi": OpInfo(90, _SIGNED, Kind.ARITHMETIC),
    "absi": OpInfo(1, _UNARY, Kind.ARITHMETIC),
    "negi": OpInfo(80, "T overflow %x", Kind.ARITHMETIC),
    "xori": OpInfo(108, _BINARY, Kind.ARITHMETIC),
    "shli": OpInfo(96, _WRAPPING, Kind.ARITHMETIC),
    "shri": OpInfo(97, _SIGNED, Kind.ARITHMETIC),
    "offset": OpInfo(81, _BINARY, Kind.ARITHMETIC),
    "cmpf": OpInfo(14, "T predicate ordered %x %y", Kind.COMPARISON),
    "cmpi": OpInfo(15, "T predicate signed %x %y", Kind.COMPARISON),
    "select": OpInfo(95, "T %condition %x %y", Kind.SELECT),
    "ftof": OpInfo(42, "T rounding %x", Kind.CAST, rounds="once"),
    "itof": OpInfo(59, "T signed rounding %x", Kind.CAST, rounds="once"),
    "ftoi": OpInfo(43, "T [saturating] signed rounding %x", Kind.CAST),
    "exti": OpInfo(37, "T signed %x", Kind.CAST),
    "trunci": OpInfo(107, "T overflow %x", Kind.CAST),
    "bitcast": OpInfo(9, _UNARY, Kind.BITCAST),
    "int_to_ptr": OpInfo(51, _UNARY, Kind.BITCAST),
    "pack": OpInfo(111, _UNARY, Kind.REPACK),
    "unpack": OpInfo(112, _UNARY, Kind.REPACK),
    "reshape": OpInfo(91, _UNARY, Kind.SHAPE, moves=1),
    "broadcast": OpInfo(11, _UNARY, Kind.SHAPE, moves=1),
    "permute": OpInfo(83, "T permutation %x", Kind.SHAPE, moves=1),
    "cat": OpInfo(12, "T axis %x %y", Kind.SHAPE, moves=2),
    "extract": OpInfo(38, _EXIT, Kind.SUBTILE, moves=1),
    "insert": OpInfo(118, _EXIT, Kind.SUBTILE, moves=2),
    "mmaf": OpInfo(73, "T [fast] %x %y %acc", Kind.MATMUL, rounds="roughly"),
    "mmaf_scaled": OpInfo(114, "T %x %y %acc %x_scale %y_scale", Kind.MATMUL, rounds="roughly"),
    "mmai": OpInfo(74, "T signed signed_rhs %x %y %acc", Kind.MATMUL),
    "reduce": OpInfo(88, "Ts axis identities %values* {}", Kind.REDUCE),
    "scan": OpInfo(94, "Ts axis reverse identities %values* {}", Kind.SCAN),
    "load_view_tko": OpInfo(62, f"{_VIEW_ACCESS} %view %index* %token?", Kind.LOAD),
    "load_ptr_tko": OpInfo(
        61,
        "T T [scope,hints,mask,padding,token] order scope? hints? "
        "%pointer %mask? %padding? %token?",
        Kind.LOAD,
    ),
    "store_view_tko": OpInfo(102, f"{_VIEW_ACCESS} %value %view %index* %token?", Kind.STORE),
    "store_ptr_tko": OpInfo(
        101,
        "T [scope,hints,mask,token] order scope? hints? %pointer %value %mask? %token?",
        Kind.STORE,
    ),
    "atomic_rmw_tko": OpInfo(
        8, "T T [mask,token] order scope mode %pointer %value %mask? %token?", Kind.UPDATE
    ),
    "atomic_cas_tko": OpInfo(
        7, "T T [mask,token] order scope %pointer %expected %value %mask? %token?", Kind.UPDATE
    ),
    "atomic_red_view_tko": OpInfo(
        117, "Ts [token] order scope mode inbounds %view %index* %value %token?", Kind.UPDATE
    ),
    "if": OpInfo(50, "Ts %condition {}", Kind.IF),
    "for": OpInfo(41, "Ts [unsigned] %values* {}", Kind.FOR),
    "loop": OpInfo(65, "Ts %values* {}", Kind.WHILE),
    "yield": OpInfo(109, _EXIT, Kind.YIELD),
    "continue": OpInfo(17, _EXIT, Kind.CONTINUE),
    "break": OpInfo(10, _EXIT, Kind.BREAK),
    "return": OpInfo(92, _EXIT, Kind.RETURN),
    "assert": OpInfo(5, "text %x", Kind.ASSERT),
    "print_tko": OpInfo(85, "Ts [token] text %values* %token?", Kind.PRINT),
    "assume": OpInfo(6, "T assumption %x", Kind.ASSUME),
    "gdc_wait_tko": OpInfo(120, "T [token] %token?", Kind.DEPENDENCY),
    "gdc_launch_dependents_tko": OpInfo(119, "T [token] %token?", Kind.DEPENDENCY),
    "make_token": OpInfo(68, "T", Kind.TOKEN),
    "join_tokens": OpInfo(60, "Ts %token*", Kind.TOKEN),
    "make_tensor_view": OpInfo(67, "Ts %pointer %shape* %strides*", Kind.ARRAY),
    "make_partition_view": OpInfo(66, "T %view", Kind.VIEW),
    "make_strided_view": OpInfo(116, "T %view", Kind.VIEW),
    "make_gather_scatter_view": OpInfo(115, "T %view", Kind.VIEW),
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
