// wgmma names each accumulator register, and asm takes only literal lists. For a width N, NAMES_N
// is the list in the instruction and VALUES_N the operands. Operands 0 to 7 are the inputs.
#pragma once

#define NAMES_8 "%8, %9, %10, %11"
#define NAMES_16 NAMES_8 ", %12, %13, %14, %15"
#define NAMES_24 NAMES_16 ", %16, %17, %18, %19"
#define NAMES_32 NAMES_24 ", %20, %21, %22, %23"
#define NAMES_40 NAMES_32 ", %24, %25, %26, %27"
#define NAMES_48 NAMES_40 ", %28, %29, %30, %31"
#define NAMES_64 NAMES_48 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_80 NAMES_64 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_96 NAMES_80 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NAMES_112 NAMES_96 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_128 NAMES_112 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define NAMES_144 NAMES_128 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define NAMES_160 NAMES_144 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define NAMES_176 NAMES_160 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_192 NAMES_176 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define NAMES_208 NAMES_192 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define NAMES_224 NAMES_208 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define NAMES_240 NAMES_224 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define NAMES_256 NAMES_240 ", %128, %129, %130, %131, %132, %133, %134, %135"

#define BLOCK(j) "+f"(d[j][0]), "+f"(d[j][1]), "+f"(d[j][2]), "+f"(d[j][3])
#define VALUES_8 BLOCK(0)
#define VALUES_16 VALUES_8, BLOCK(1)
#define VALUES_24 VALUES_16, BLOCK(2)
#define VALUES_32 VALUES_24, BLOCK(3)
#define VALUES_40 VALUES_32, BLOCK(4)
#define VALUES_48 VALUES_40, BLOCK(5)
#define VALUES_64 VALUES_48, BLOCK(6), BLOCK(7)
#define VALUES_80 VALUES_64, BLOCK(8), BLOCK(9)
#define VALUES_96 VALUES_80, BLOCK(10), BLOCK(11)
#define VALUES_112 VALUES_96, BLOCK(12), BLOCK(13)
#define VALUES_128 VALUES_112, BLOCK(14), BLOCK(15)
#define VALUES_144 VALUES_128, BLOCK(16), BLOCK(17)
#define VALUES_160 VALUES_144, BLOCK(18), BLOCK(19)
#define VALUES_176 VALUES_160, BLOCK(20), BLOCK(21)
#define VALUES_192 VALUES_176, BLOCK(22), BLOCK(23)
#define VALUES_208 VALUES_192, BLOCK(24), BLOCK(25)
#define VALUES_224 VALUES_208, BLOCK(26), BLOCK(27)
#define VALUES_240 VALUES_224, BLOCK(28), BLOCK(29)
#define VALUES_256 VALUES_240, BLOCK(30), BLOCK(31)

#define FOR_EACH_WIDTH(X)                                                                       \
  X(8) X(16) X(24) X(32) X(40) X(48) X(64) X(80) X(96) X(112) X(128) X(144) X(160) X(176)       \
  X(192) X(208) X(224) X(240) X(256)
