// The Python side's handle on an encoded program.
#pragma once

#include <cstring>
#include <stdexcept>
#include <utility>
#include <vector>

#include "shared/program.h"

namespace fastsde {

class OwnedCode {
  public:
    OwnedCode(const std::vector<int32_t>& instructions, std::vector<int32_t> details,
              const std::vector<int32_t>& states, int32_t invariant_count, int32_t register_columns)
        : instructions_(unflatten<Instruction>(instructions)),
          details_(std::move(details)),
          states_(unflatten<State>(states)),
          code_{instructions_.data(),
                details_.data(),
                states_.data(),
                static_cast<int32_t>(instructions_.size()),
                static_cast<int32_t>(states_.size()),
                invariant_count,
                register_columns} {}
    OwnedCode(const OwnedCode&) = delete;
    OwnedCode& operator=(const OwnedCode&) = delete;

    const Code& code() const { return code_; }

  private:
    template <class Struct>
    static std::vector<Struct> unflatten(const std::vector<int32_t>& integers) {
        const size_t bytes = integers.size() * sizeof(int32_t);
        if (bytes % sizeof(Struct))
            throw std::invalid_argument("The encoded program is cut short.");
        std::vector<Struct> structs(bytes / sizeof(Struct));
        if (bytes) std::memcpy(structs.data(), integers.data(), bytes);
        return structs;
    }

    std::vector<Instruction> instructions_;
    std::vector<int32_t> details_;
    std::vector<State> states_;
    Code code_;
};

}  // namespace fastsde
