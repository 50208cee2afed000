// The CPU engine behind a pipe, so that tests on this machine can run a build for another.
// Every message is a count and that many integers. Tensors lie in a file that both sides map.
#include <fcntl.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <stdexcept>

#include "cpu/engine.h"
#include "shared/owned_code.h"

namespace {

using namespace fastsde;

std::vector<int64_t> receive() {
    int64_t count;
    if (std::fread(&count, sizeof count, 1, stdin) != 1) std::exit(0);
    std::vector<int64_t> numbers(count);
    if (std::fread(numbers.data(), sizeof count, count, stdin) != numbers.size()) std::exit(1);
    return numbers;
}

std::vector<int32_t> receive_narrow() {
    const auto numbers = receive();
    return {numbers.begin(), numbers.end()};
}

std::unique_ptr<OwnedCode> receive_code() {
    const auto counts = receive_narrow();
    if (counts.empty()) return nullptr;
    const auto instructions = receive_narrow(), details = receive_narrow(),
               states = receive_narrow();
    return std::make_unique<OwnedCode>(instructions, details, states, counts[0], counts[1]);
}

void serve(const cpu::InstructionSet& set) {
    const auto head = receive(), job = receive();
    const cpu::Threads threads{static_cast<int>(head[1]), nullptr};
    if (head[0]) {
        const std::string_view bytes(reinterpret_cast<const char*>(job.data()), 8 * job.size());
        return cpu::jump(set, threads, JumpStep::unpack(bytes));
    }
    const auto forward = receive_code(), backward = receive_code();
    cpu::solve(set, threads, forward ? &forward->code() : nullptr,
               backward ? &backward->code() : nullptr, job, [] { return false; });
}

}  // namespace

// Arguments: the file, the address to map it at, and its size.
int main(int, char** arguments) {
    void* const address = reinterpret_cast<void*>(std::atoll(arguments[2]));
    if (mmap(address, std::atoll(arguments[3]), PROT_READ | PROT_WRITE, MAP_SHARED,
             open(arguments[1], O_RDWR), 0) != address) {
        std::fputs("Cannot map the tensors where the tests have them.\n", stderr);
        return 1;
    }
    const cpu::InstructionSet& set = *cpu::instruction_sets()[0];
    std::printf("%s %d", set.name, set.float32.lanes * set.float32.element_size);
    for (const char* name : kOpNames) std::printf(" %s", name);
    for (std::puts(""); std::fflush(stdout) == 0;) {
        try {
            serve(set);
            std::puts("");
        } catch (const std::out_of_range& error) {
            std::printf("IndexError %s\n", error.what());
        } catch (const std::invalid_argument& error) {
            std::printf("ValueError %s\n", error.what());
        }
    }
}
