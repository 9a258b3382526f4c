//! The parts of Python that Monty has, and that act there as in CPython. Lists are of words.

use ruff_python_stdlib::builtins::is_python_builtin;

const NEWEST_MINOR_VERSION: u8 = 14;

pub const BUILTINS: &str = "print len range str int float list dict sum min max sorted abs all any \
    bin bool bytes chr divmod enumerate filter frozenset hex isinstance iter map next oct ord pow \
    repr reversed round set slice tuple type zip __name__ Ellipsis NotImplemented ArithmeticError \
    AssertionError AttributeError BaseException Exception FileExistsError FileNotFoundError \
    ImportError IndexError KeyError KeyboardInterrupt LookupError MemoryError ModuleNotFoundError \
    NameError NotImplementedError OSError OverflowError PermissionError RecursionError \
    RuntimeError StopIteration SyntaxError TimeoutError TypeError UnboundLocalError \
    UnicodeDecodeError UnicodeEncodeError ValueError ZeroDivisionError";

/// Monty has no bound methods, so these can only be called on the spot.
pub const METHODS: &str = "append get items keys values join split strip lower upper format add \
    appendleft capitalize casefold clear copy count decode difference discard encode end \
    endswith expandtabs extend extendleft find findall finditer fullmatch group groupdict groups \
    hex index insert intersection isalnum isalpha isascii isdecimal isdigit isdisjoint \
    isidentifier islower isnumeric isoformat isoweekday isspace issubset issuperset istitle \
    isupper ljust lstrip match most_common partition pop popitem popleft remove removeprefix \
    removesuffix replace reverse rfind rindex rjust rotate rpartition rsplit rstrip search \
    setdefault sort span splitlines start startswith sub subtract swapcase symmetric_difference \
    title total total_seconds union update weekday zfill _asdict _replace";

pub const FIELDS: &str = "args day days hour maxlen microsecond microseconds minute month \
    pattern second seconds year _fields";

pub const TYPES: &str = "bool bytes dict float frozenset int list set str tuple";

pub const MUTATING_METHODS: &str = "add append appendleft clear discard extend insert pop popitem \
    popleft remove reverse setdefault sort update";

pub fn missing_keywords_of(function: &str) -> &'static str {
    match function {
        "dumps" => "check_circular cls default",
        "gather" => "return_exceptions",
        "loads" => "cls object_hook object_pairs_hook parse_constant parse_float parse_int strict",
        "print" => "file",
        _ => "",
    }
}

/// The endless iterators of `itertools` are left out, since Monty's `zip` and the like are eager.
pub fn members_of(module: &str) -> Option<&'static str> {
    Some(match module {
        "asyncio" => "gather run",
        "base64" => {
            "b16decode b16encode b32decode b32encode b64decode b64encode \
            urlsafe_b64decode urlsafe_b64encode"
        }
        "collections" => "Counter defaultdict deque",
        "datetime" => "date datetime timedelta",
        "functools" => "partial reduce",
        "itertools" => {
            "accumulate chain compress dropwhile filterfalse islice pairwise starmap \
            takewhile zip_longest"
        }
        "json" => "JSONDecodeError dumps loads",
        "math" => {
            "acos acosh asin asinh atan atan2 atanh ceil comb copysign cos cosh degrees e exp \
            fabs factorial floor fmod frexp gcd inf isclose isfinite isinf isnan isqrt lcm ldexp \
            log log10 log2 modf nan perm pi pow radians sin sinh sqrt tan tanh tau trunc"
        }
        "os" | "sys" => "",
        "re" => {
            "DOTALL I IGNORECASE M MULTILINE S compile escape findall finditer fullmatch match \
            search split sub"
        }
        "typing" => {
            "Any Callable Dict Iterable Iterator List Literal Mapping Optional Sequence Set \
            Tuple Union"
        }
        _ => return None,
    })
}

pub fn has(list: &str, word: &str) -> bool {
    list.split(' ').any(|known| known == word) && !word.is_empty()
}

/// The CPython rungs also start with the modules that they preload.
pub fn is_known_to_cpython(name: &str) -> bool {
    is_python_builtin(name, NEWEST_MINOR_VERSION, false)
        || name.starts_with("__") && name.ends_with("__")
        || has("np numpy pandas", name)
}
