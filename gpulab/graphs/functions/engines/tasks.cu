// What the kernels that run a graph of functions share. tables.py defines the macros before this,
// and `apply` after it.

typedef long long word;
typedef unsigned long long unit;

enum Cause { RAISED = 1, STALLED = 2, INTERRUPTED = 3, STARVED = 4, OVERFLOWED = 5 };

struct Control {
    unsigned cause;    // why the run must end, or 0. The host writes it to interrupt.
    unsigned arrived;  // the blocks that have reached the barrier between steps, ever
};

// In host memory: the first task that failed. Only a LOCATING kernel, which is built after a failure
// to repeat it, gives the step and the element. So no other's code has to carry them.
struct Report {
    word cause, position, arguments[ARGUMENTS], step, element;
};

// The fields are those of JOB_FIELDS in jobs.py.
struct Job {
    const unit* records;
    word rounds;
    const word* constants;
    word constant_count;
    const word* given;  // the inputs of the first step
    word input_count;
    const int* feeds;  // for each input: the slot that feeds it, or ~n if it takes stream n
    word* carried;
    const int* outputs;
    word output_count;
    word* history;
    word steps;
    word first_kept;  // the step whose outputs are the first in `history`
    const word* streams;  // a row of `steps` words for each, or null
    word elements;  // the copies of the graph, if each thread runs a whole one
    word* lists;  // the room for long lists, for each thread if it runs a whole graph
    const word* pool;  // the constant arrays
    word* values;
    word epoch;
    word* stamps;
    Control* control;
    Report* report;
    word timeout_ns;
    word patience_ns;
    word stack_bytes;  // that recursive calls may take
};

#if NARROW
typedef unsigned short field;
#else
typedef unsigned field;
#endif
constexpr int PER_UNIT = sizeof(unit) / sizeof(field);
constexpr int UNITS = (1 + RESULTS + ARGUMENTS + PER_UNIT - 1) / PER_UNIT;

// One task. Op 0 is an idle lane, and slot 0 is no argument or no result.
struct Record {
    unit units[UNITS];

    __device__ unsigned at(int n) const {
        return field(units[n / PER_UNIT] >> (8 * sizeof(field) * (n % PER_UNIT)));
    }
    __device__ unsigned op() const { return at(0); }
    __device__ unsigned result(int n) const { return at(1 + n); }
    __device__ unsigned argument(int n) const { return at(1 + RESULTS + n); }

    __device__ static Record load(const unit* first, int stride) {
        Record record;
#pragma unroll
        for (int n = 0; n < UNITS; ++n) record.units[n] = first[n * stride];
        return record;
    }
};

__device__ __forceinline__ word now() {
    word time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time)::"memory");
    return time;
}

__device__ __forceinline__ bool must_end(Control* control) {
    return *(volatile unsigned*)&control->cause;
}

__device__ __forceinline__ word streamed(const Job& job, int feed, word step) {
    return __ldg(job.streams + ~feed * job.steps + step);
}

__device__ __forceinline__ word first_input(const Job& job, int n) {
    return STREAMS && job.feeds[n] < 0 ? streamed(job, job.feeds[n], 0) : job.given[n];
}

#if LOOPS
constexpr word OVERDUE = -1, TOO_DEEP = -2;
__shared__ Control* watched_control;
__shared__ word watched_timeout_ns;
__shared__ word watched_since[THREADS];

// A task's loops call this now and then, and leave if it says so.
extern "C" __device__ int gpulab_stopped() {
    word& since = watched_since[threadIdx.x];
    const word time = now();
    if (since == 0) since = time;
    if (time - since > watched_timeout_ns) since = OVERDUE;
    return since == OVERDUE || must_end(watched_control);
}
#endif

#if RECURSIVE
struct Descent {
    unsigned address, calls;  // the stack at the thread's last recursive call, and their count
};
__shared__ Descent descents[THREADS];
__shared__ word stack_floor;
__shared__ int largest_frame;

// The stack grows down, and has the same addresses in every thread.
__device__ __forceinline__ word stack_address() {
    unsigned address;
    asm volatile("stacksave.u32 %0;" : "=r"(address));
    return address;
}

// A recursive function calls this first, and leaves if it says so. A frame is written before it can
// be checked, so there must be room for another as large as any that has been seen.
extern "C" __device__ int gpulab_may_not_descend() {
    Descent& own = descents[threadIdx.x];
    const word here = stack_address(), frame = own.address - here;
    own.address = here;
    if (frame > largest_frame) atomicMax(&largest_frame, int(frame));
    if (here - largest_frame >= stack_floor) return ++own.calls % 256 == 0 && gpulab_stopped();
    watched_since[threadIdx.x] = TOO_DEEP;
    return 1;
}
#endif

__device__ __forceinline__ void start_watchdog(const Job& job) {
#if RECURSIVE
    descents[threadIdx.x] = {unsigned(stack_address()), 0};
    if (threadIdx.x == 0) stack_floor = stack_address() - job.stack_bytes, largest_frame = 0;
#endif
#if LOOPS
    if (threadIdx.x == 0) watched_control = job.control, watched_timeout_ns = job.timeout_ns;
    __syncthreads();
#endif
}

__device__ __forceinline__ void fail(
    const Job& job, Cause cause, word position, const word* in, word step = 0, word element = 0) {
    if (atomicCAS(&job.control->cause, 0, cause) != 0) return;
    job.report->cause = cause;
    job.report->position = position;
#pragma unroll
    for (int n = 0; n < ARGUMENTS; ++n) job.report->arguments[n] = in ? in[n] : 0;
    if (LOCATING) job.report->step = step, job.report->element = element;
}

__device__ __forceinline__ bool apply(int op, const word* in, word* out);

// Runs one task, and says whether it gave its results. A trace has a row each for the starts, the
// ends, the SMs and the results, and a column for each position.
__device__ __forceinline__ bool perform(
    const Job& job, int op, word position, const word* in, word* out, word step, word element = 0) {
#if LOOPS
    watched_since[threadIdx.x] = 0;
#endif
#if TRACED
    const word columns = job.rounds * LANES;
    volatile word* stamps = job.stamps + position;
    unsigned sm;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
    if (op) stamps[2 * columns] = sm, stamps[0] = now();
#endif
    if (!apply(op, in, out)) {
        Cause cause = RAISED;
#if LOOPS
        if (watched_since[threadIdx.x] == OVERDUE) cause = STALLED;
        if (RECURSIVE && watched_since[threadIdx.x] == TOO_DEEP) cause = OVERFLOWED;
#endif
        fail(job, cause, position, in, step, element);
        return false;
    }
#if TRACED
    if (op) {
#pragma unroll
        for (int n = 0; n < RESULTS; ++n) stamps[(3 + n) * columns] = out[n];
        stamps[columns] = now();
    }
#endif
    return true;
}
