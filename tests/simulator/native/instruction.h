// A decoded sm_90 instruction. Opcodes and modifiers are spelt as the disassembler prints them.
#pragma once

#include <bitset>
#include <vector>

#include "lanes.h"

// clang-format off
#define INTEGER_OPCODES(_) \
    _(MOV) _(SEL) _(CS2R) _(S2R) _(R2UR) _(P2R) _(R2P) _(PLOP3) _(IABS) _(IADD3) _(IMAD) _(ISETP) \
    _(LEA) _(LOP3) _(SHF) _(SGXT) _(BMSK) _(FLO) _(POPC) _(BREV) _(PRMT) _(VIADD) _(VIMNMX) \
    _(VIMNMX3) _(VIADDMNMX) _(HFMA2) _(LDC)
#define FLOAT_OPCODES(_) \
    _(FADD) _(FMUL) _(FFMA) _(FMNMX) _(FSEL) _(FSET) _(FSETP) _(FCHK) _(MUFU) _(DADD) _(DMUL) \
    _(DFMA) _(DSETP) _(F2F) _(F2FP) _(F2I) _(I2F) _(I2FP) _(FRND)
#define COLLECTIVE_OPCODES(_) _(SHFL) _(VOTE) _(REDUX) _(MATCH) _(HMMA) _(DMMA)
#define MEMORY_OPCODES(_) \
    _(LD) _(LDG) _(LDL) _(LDS) _(LDSM) _(ST) _(STG) _(STL) _(STS) _(STSM) _(ATOMG) _(REDG)
#define CONTROL_OPCODES(_) \
    _(NOP) _(YIELD) _(DEPBAR) _(BRA) _(BRX) _(CALL) _(RET) _(EXIT) _(BPT) _(BSSY) _(BSYNC) \
    _(BREAK) _(BMOV) _(WARPSYNC) _(ENDCOLLECTIVE) _(BAR) _(B2R) \
    _(MEMBAR) _(ERRBAR) _(CGAERRBAR) _(CCTL)

#define MODIFIERS(_) \
    _(X) _(HI) _(WIDE) _(SX32) _(L) _(R) _(W) _(SH) _(EX) _(AND) _(OR) _(XOR) _(MIN) _(MAX) _(ADD) \
    _(SUM) _(U8) _(S8) _(U16) _(S16) _(U32) _(S32) _(U64) _(S64) _(F32) _(F64) _(TF32) _(FTZ) \
    _(SAT) _(RM) _(RP) _(RZ) _(TRUNC) _(FLOOR) _(CEIL) _(NAN) _(D2) _(D4) _(D8) _(M2) _(M4) _(M8) \
    _(EX2) _(LG2) _(RCP) _(RSQ) _(SQRT) _(SIN) _(COS) _(TANH) _(RCP64H) _(RSQ64H) _(DIV) _(CONV) \
    _(COLLECTIVE) _(CLEAR) _(ARV) _(RED) _(IDX) _(BFLY) _(UP) _(DOWN) _(ANY) _(ALL) _(CONSTANT) \
    _(B1) _(B2) _(B3) _(2) _(4) _(32) _(64) _(128) _(1684) _(1688) _(8x8x4) _(16x8x4) \
    _(16x8x8) _(16x8x16) _(16x2) _(U16x2) _(S16x2) _(RELU) _(U)

#define ENUMERATOR(name) k##name,
enum Opcode {
    INTEGER_OPCODES(ENUMERATOR) FLOAT_OPCODES(ENUMERATOR) COLLECTIVE_OPCODES(ENUMERATOR)
    MEMORY_OPCODES(ENUMERATOR) CONTROL_OPCODES(ENUMERATOR) kUnknownOpcode
};
enum Modifier { MODIFIERS(ENUMERATOR) kModifierCount };
// clang-format on

// Which file of the simulator runs an opcode.
enum class Family { kInteger, kFloat, kCollective, kMemory, kControl, kUnknown };

// A comparison is the set of the outcomes for which it holds.
enum Outcome { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

// Rows of a warp's register file. A uniform register is a row whose lanes are all alike, and the
// zero register is followed by more zeros, for operands that span several registers.
constexpr int kFirstUniformRegister = 256, kZeroRegister = 336, kRegisterRows = 352;
constexpr int kTruePredicate = 7, kFirstUniformPredicate = 8, kPredicates = 16;
constexpr int kScoreboards = 6, kInstructionBytes = 16;

struct Operand {
    enum Kind { kRegister, kImmediate, kConstant, kAddress, kPredicate, kNamed };
    Kind kind = kRegister;
    int index = kZeroRegister;          // of a register, a predicate or a convergence barrier
    int uniform_index = kZeroRegister;  // an address's second register
    int bank = 0;
    int first_bit = 0;  // R1.B2 and R1.H1 start at bit 16
    i64 immediate = 0;  // also an address's offset
    bool negated = false, absolute = false, inverted = false;
    bool wide = false;  // an address in a pair of registers
    std::string name;
};

struct Instruction {
    Opcode opcode = kUnknownOpcode;
    Family family = Family::kUnknown;
    std::bitset<kModifierCount> modifiers;
    int comparison = 0;
    bool uniform = false;
    u32 float_immediate = 0;  // from the encoding, as the text rounds it
    Operand guard;
    std::vector<Operand> values;  // the destination first
    std::vector<Operand> predicates_written, predicates_read;

    // The compiler's schedule: the cycles until the warp's next instruction, the scoreboards that
    // tell when the result is written and the sources are read, and those to wait for beforehand.
    int stall = 0, write_scoreboard = 0, read_scoreboard = 0;
    u32 awaited_scoreboards = 0;

    bool has(Modifier modifier) const { return modifiers[modifier]; }
    bool is_signed_narrow() const { return has(kS8) || has(kS16); }
    int access_bytes() const {
        if (has(kU8) || has(kS8)) return 1;
        if (has(kU16) || has(kS16)) return 2;
        return has(k128) ? 16 : has(k64) || has(kF64) ? 8 : 4;
    }
};

using Code = std::vector<Instruction>;
