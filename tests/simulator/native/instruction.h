// A decoded sm_90 instruction. Opcodes and modifiers are spelt as the disassembler prints them.
#pragma once

#include <bitset>
#include <vector>

#include "lanes.h"

// clang-format off
#define INTEGER_OPCODES(X) \
    X(MOV) X(SEL) X(CS2R) X(S2R) X(R2UR) X(P2R) X(R2P) X(PLOP3) X(IABS) X(IADD3) X(IMAD) X(ISETP) \
    X(LEA) X(LOP3) X(SHF) X(SGXT) X(BMSK) X(FLO) X(POPC) X(BREV) X(PRMT) X(VIADD) X(VIMNMX) \
    X(VIADDMNMX) X(HFMA2) X(LDC)
#define FLOAT_OPCODES(X) \
    X(FADD) X(FMUL) X(FFMA) X(FMNMX) X(FSEL) X(FSET) X(FSETP) X(FCHK) X(MUFU) X(DADD) X(DMUL) \
    X(DFMA) X(DSETP) X(F2F) X(F2I) X(I2F) X(I2FP) X(FRND)
#define COLLECTIVE_OPCODES(X) X(SHFL) X(VOTE) X(REDUX) X(MATCH) X(HMMA) X(DMMA)
#define MEMORY_OPCODES(X) \
    X(LD) X(LDG) X(LDL) X(LDS) X(LDSM) X(ST) X(STG) X(STL) X(STS) X(STSM) X(ATOMG) X(REDG)
#define CONTROL_OPCODES(X) \
    X(NOP) X(YIELD) X(DEPBAR) X(BRA) X(BRX) X(CALL) X(RET) X(EXIT) X(BPT) X(BSSY) X(BSYNC) X(BREAK) \
    X(BMOV) X(WARPSYNC) X(ENDCOLLECTIVE) X(BAR) X(B2R)

#define MODIFIERS(X) \
    X(X) X(HI) X(WIDE) X(SX32) X(L) X(R) X(W) X(SH) X(EX) X(AND) X(OR) X(XOR) X(MIN) X(MAX) X(ADD) \
    X(SUM) X(U8) X(S8) X(U16) X(S16) X(U32) X(S32) X(U64) X(S64) X(F32) X(F64) X(TF32) X(FTZ) \
    X(SAT) X(RM) X(RP) X(RZ) X(TRUNC) X(FLOOR) X(CEIL) X(NAN) X(D2) X(D4) X(D8) X(M2) X(M4) X(M8) \
    X(EX2) X(LG2) X(RCP) X(RSQ) X(SQRT) X(SIN) X(COS) X(TANH) X(RCP64H) X(RSQ64H) X(DIV) X(CONV) \
    X(COLLECTIVE) X(CLEAR) X(ARV) X(RED) X(IDX) X(BFLY) X(UP) X(DOWN) X(ANY) X(ALL) X(CONSTANT) \
    X(B1) X(B2) X(B3) X(2) X(4) X(32) X(64) X(128) X(1684) X(1688) X(8x8x4) X(16x8x4) \
    X(16x8x8) X(16x8x16)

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
