// From the disassembler's text to instructions. What is not understood faults only if it is run.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "instruction.h"

namespace parsing {

using Text = std::string_view;

#define SPELLING(name) #name,
#define PLUS_ONE(name) +1
constexpr Text kOpcodeNames[] = {INTEGER_OPCODES(SPELLING) FLOAT_OPCODES(
    SPELLING) COLLECTIVE_OPCODES(SPELLING) MEMORY_OPCODES(SPELLING) CONTROL_OPCODES(SPELLING)};
constexpr int kFamilySizes[] = {INTEGER_OPCODES(PLUS_ONE), FLOAT_OPCODES(PLUS_ONE),
                                COLLECTIVE_OPCODES(PLUS_ONE), MEMORY_OPCODES(PLUS_ONE),
                                CONTROL_OPCODES(PLUS_ONE)};
constexpr Text kModifierNames[] = {MODIFIERS(SPELLING)};
// In the order of their sets of outcomes.
constexpr Text kComparisons[] = {"F",   "LT",  "EQ",  "LE",  "GT",  "NE",  "GE", "NUM",
                                 "NAN", "LTU", "EQU", "LEU", "GTU", "NEU", "GEU"};
// Defaults, aliases and cache hints.
constexpr Text kWithoutEffect[] = {
    "E",   "LUT",    "MOV", "IADD",   "SHL",    "SYNC",   "REL",     "NOINC",   "NODEC",
    "NTZ", "MMA",    "BF",  "16",     "M88",    "TRAP",   "RN",      "POPC",    "LU",
    "EF",  "EL",     "NA",  "GPU",    "SYS",    "CTA",    "SC",      "IVALL",   "PF1",
    "PF2", "PACK_B", "SM",  "STRONG", "RESULT", "LTC64B", "LTC128B", "LTC256B", "DEFER_BLOCKING"};
// Uniform instructions whose name is not U and that of the ordinary one.
constexpr Text kUniformNames[][2] = {{"S2UR", "S2R"},  {"R2UR", "R2UR"}, {"VOTEU", "VOTE"},
                                     {"UP2UR", "P2R"}, {"UR2UP", "R2P"}, {"REDUX", "REDUX"}};

// The position of `name`, or the number of names.
template <size_t Count>
size_t position(const Text (&names)[Count], Text name) {
    return std::find(names, names + Count, name) - names;
}

// Removes and returns what precedes the next separator.
inline Text take(Text& text, const char* separators) {
    const Text word = text.substr(0, text.find_first_of(separators));
    text.remove_prefix(std::min(text.find_first_not_of(separators, word.size()), text.size()));
    return word;
}

inline bool take_prefix(Text& text, Text prefix) {
    if (text.substr(0, prefix.size()) != prefix) return false;
    text.remove_prefix(prefix.size());
    return true;
}

inline bool contains(Text text, Text part) { return text.find(part) != Text::npos; }
inline u64 number(Text text) { return strtoull(std::string(text).c_str(), nullptr, 0); }

inline int register_row(Text name) {
    if (name == "RZ" || name == "URZ") return kZeroRegister;
    return take_prefix(name, "UR") ? kFirstUniformRegister + number(name) : number(name.substr(1));
}

// c[0x3][R2+0x10], [R1+UR4+-0x8] or desc[UR4][R2.64]
inline bool parse_address(Text text, Operand& operand) {
    operand.kind = text[0] == 'c' ? Operand::kConstant : Operand::kAddress;
    if (text[0] == 'c') operand.bank = number(text.substr(2));
    for (Text terms = text.substr(text.rfind('[') + 1); !terms.empty();) {
        Text term = take(terms, "+]");
        if (term[0] == 'R') {
            operand.index = register_row(take(term, "."));
            operand.wide = term == "64";
            if (!term.empty() && !operand.wide) return false;
        } else if (term[0] == 'U') {
            operand.uniform_index = register_row(term);
        } else {
            operand.immediate = number(term);
        }
    }
    return true;
}

inline bool parse_operand(Text text, Operand& operand) {
    if (contains(text, "INF") || contains(text, "NAN") || isdigit(text[text[0] == '-'])) {
        operand.kind = Operand::kImmediate;
        if (contains(text, "0x")) operand.immediate = number(text);
        return true;
    }
    operand.negated = take_prefix(text, "-");
    operand.inverted = take_prefix(text, "~") || take_prefix(text, "!");
    operand.absolute = take_prefix(text, "|");
    if (operand.absolute) text = take(text, "|");
    if (text.back() == ']') return parse_address(text, operand);
    if (text == "PR" || text == "UPR" || text[0] == 'S' || text[0] == 'B') {
        operand.kind = Operand::kNamed;
        operand.name = text;
        if (text[0] == 'B') operand.index = number(text.substr(1));
        if (take_prefix(text, "SB")) operand.index = number(text);
        return true;
    }
    if (text[0] == 'P' || contains(text, "UP")) {
        operand.kind = Operand::kPredicate;
        const int first = text[0] == 'U' ? kFirstUniformPredicate : 0;
        operand.index = text.back() == 'T' ? kTruePredicate : first + text.back() - '0';
        return true;
    }
    if (text[0] != 'R' && text[0] != 'U') return false;
    operand.index = register_row(take(text, "."));
    if (text.empty() || text == "ROW" || text == "COL") return true;
    operand.first_bit = (text[0] == 'B' ? 8 : 16) * (text.back() - '0');
    return text.size() == 2 && (text[0] == 'B' || text[0] == 'H');
}

inline bool parse_mnemonic(Text text, Instruction& instruction) {
    if (contains(text, "F2F.F64.F32")) instruction.modifiers.set(kWIDE);
    Text name = take(text, ".");
    for (const auto& [uniform, ordinary] : kUniformNames) {
        if (name == uniform) name = ordinary, instruction.uniform = true;
    }
    instruction.uniform |= take_prefix(name, "U");
    instruction.opcode = Opcode(position(kOpcodeNames, name == "BRXU" ? "BRX" : name));
    while (!text.empty()) {
        const Text word = take(text, ".");
        const size_t comparison = position(kComparisons, word);
        if (comparison < std::size(kComparisons) && instruction.opcode != kFMNMX) {
            instruction.comparison = comparison;
        } else if (const size_t found = position(kModifierNames, word); found < kModifierCount) {
            instruction.modifiers.set(found);
        } else if (position(kWithoutEffect, word) == std::size(kWithoutEffect)) {
            return false;
        }
    }
    return instruction.opcode != kUnknownOpcode;
}

inline Family family_of(Opcode opcode) {
    int family = 0;
    for (int rest = opcode; rest >= kFamilySizes[family];) rest -= kFamilySizes[family++];
    return Family(family);
}

// Whether the predicate that comes next among the operands is a result.
inline bool writes_next_predicate(const Instruction& instruction, bool last) {
    if (instruction.opcode == kPLOP3) return instruction.predicates_written.size() < 2;
    if (instruction.opcode == kVOTE) return !last;
    if (instruction.family == Family::kControl) return instruction.opcode == kB2R;
    return instruction.values.size() <= 1;
}

inline bool parse_text(Text text, Instruction& instruction) {
    instruction.guard.index = kTruePredicate;
    if (take_prefix(text, "@")) parse_operand(take(text, " "), instruction.guard);
    if (!parse_mnemonic(take(text, " "), instruction)) return false;
    const Opcode opcode = instruction.opcode;
    instruction.family = family_of(opcode);
    // So that sources are numbered from 1 in instructions that write only predicates, too.
    if (opcode == kISETP || opcode == kFSETP || opcode == kDSETP || opcode == kFCHK) {
        instruction.values.emplace_back();
    }
    while (!text.empty() && text[0] != '{') {
        Operand operand;
        if (!parse_operand(take(text, ", "), operand)) return false;
        if (operand.kind != Operand::kPredicate) {
            instruction.values.push_back(operand);
        } else if (writes_next_predicate(instruction, text.empty())) {
            instruction.predicates_written.push_back(operand);
        } else {
            instruction.predicates_read.push_back(operand);
        }
    }
    return true;
}

// Each line holds the low and the high word of an instruction's encoding, and then its text.
inline Code parse(Text listing) {
    Code code;
    while (!listing.empty()) {
        Text line = take(listing, "\n");
        Instruction& instruction = code.emplace_back();
        instruction.float_immediate = number(take(line, " ")) >> 32;
        const u64 high = number(take(line, " "));
        instruction.stall = high >> 41 & 15;
        instruction.write_scoreboard = high >> 46 & 7;
        instruction.read_scoreboard = high >> 49 & 7;
        instruction.awaited_scoreboards = high >> 52 & 63;
        if (!parse_text(line, instruction)) instruction.family = Family::kUnknown;
    }
    return code;
}

}  // namespace parsing
