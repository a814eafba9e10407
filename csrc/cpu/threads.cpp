// Mends two habits of GNU's OpenMP runtime, whose threads the kernels share with torch. It is found by
// its name, since torch brings it whichever compiler built the extension.
#include "../launch.h"

#ifdef __linux__

#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <system_error>
#include <thread>

namespace pydsse::cpu {
namespace {

template <class Function>
Function* in_libgomp(const char* name) {
    void* library = dlopen("libgomp.so.1", RTLD_LAZY | RTLD_NOLOAD);
    return library ? reinterpret_cast<Function*>(dlsym(library, name)) : nullptr;
}

// Ends the calling thread's team. Its next parallel region starts another.
void end_team() {
    constexpr int soft = 1;  // omp_pause_soft, which keeps the settings
    if (const auto pause = in_libgomp<int(int)>("omp_pause_resource_all")) pause(soft);
}

// A waiting thread spins for milliseconds, unless the runtime has more threads than there are cores.
// That is its only switch once it has loaded, and a team that sleeps between regions sets it.
void start_sleeping_team() {
    const auto cores = in_libgomp<int()>("omp_get_num_procs");
    const auto parallel = in_libgomp<void(void (*)(void*), void*, unsigned, unsigned)>("GOMP_parallel");
    if (cores && parallel) parallel([](void*) {}, nullptr, unsigned(cores()) + 1, 0);
}

// The total time for which this process's threads have been ready to run, with no core to run on.
std::chrono::nanoseconds time_queued() {
    long long total = 0;
    DIR* tasks = opendir("/proc/self/task");
    if (!tasks) return {};
    while (const dirent* task = readdir(tasks)) {
        if (task->d_name[0] == '.') continue;
        char path[sizeof task->d_name + 32];
        std::snprintf(path, sizeof path, "/proc/self/task/%s/schedstat", task->d_name);
        if (FILE* file = std::fopen(path, "re")) {
            long long running, queued;
            if (std::fscanf(file, "%lld %lld", &running, &queued) == 2) total += queued;
            std::fclose(file);
        }
    }
    closedir(tasks);
    return std::chrono::nanoseconds(total);
}

// Spinning is fastest on free cores. On busy ones it keeps the core from the thread that it waits for,
// and every parallel region costs a time slice. So spinning stops while threads queue for cores.
[[noreturn]] void watch() {
    constexpr std::chrono::milliseconds period(100), tolerated = period / 4;
    constexpr int calm_periods_to_spin = 3;
    int periods_left = 0;
    for (auto before = time_queued();;) {
        std::this_thread::sleep_for(period);
        const auto now = time_queued();
        if (now - before > tolerated) {
            if (periods_left == 0) start_sleeping_team();
            periods_left = calm_periods_to_spin;
        } else if (periods_left > 0 && --periods_left == 0) {
            end_team();
        }
        before = now;
    }
}

std::atomic<bool> watching{false};

// A forked child has none of its parent's threads, and would wait for the team for ever.
[[maybe_unused]] const int fork_handlers = pthread_atfork(end_team, nullptr, [] { watching = false; });

}  // namespace

void spin_only_on_free_cores() {
    if (watching.load(std::memory_order_relaxed) || watching.exchange(true)) return;
    try {
        std::thread(watch).detach();
    } catch (const std::system_error&) {  // no thread is to be had, and the work can go on without it
    }
}

}  // namespace pydsse::cpu

#else

void pydsse::cpu::spin_only_on_free_cores() {}

#endif
