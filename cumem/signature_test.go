package cumem

import (
	"fmt"
	"strings"
	"testing"

	"github.com/residency/residency/internal/check"
	"github.com/residency/residency/internal/number"
)

// brief writes each parameter as its class and size, with ? for a class that is unknown.
func brief(params []check.Param) string {
	if params == nil {
		return "unknown"
	}
	letters := map[number.Class]string{number.Unknown: "?", number.Integer: "i", number.Float32: "f", number.Float64: "d"}
	var all []string
	for _, p := range params {
		all = append(all, fmt.Sprint(letters[p.Class], p.Size))
	}
	return strings.Join(all, " ")
}

func TestParametersAreReadFromPTX(t *testing.T) {
	for list, want := range map[string]string{
		"":     "",
		"(\n)": "",
		"(\n\t.param .u64 k_param_0,\n\t.param .f32 k_param_1,\n\t.param .s8 k_param_2\n)": "i8 f4 i1",
		"(.param .u64 .ptr .global .align 16 p, .param .u64 .ptr.align 1 q)":               "i8 i8",
		"(.param .b32 a, .param .b64 b, .param .f64 c /* , */, .param .f16 d)":             "?4 ?8 d8 i2",
		"(.param .align 8 .b8 a[24], .param .f32 b[3])":                                    "?24 f12",
		"(.param .u32 a, .param .b8 b[0x10])":                                              "unknown",
		"(.param .texref a)":                                                               "unknown",
	} {
		if got := brief(readDeclarations(".visible .entry k" + list + " {}")["k"].params); got != want {
			t.Errorf("%q: got %q, want %q", list, got, want)
		}
	}
}

func TestDriversSizesOverruleThePTX(t *testing.T) {
	read := readParams("(.param .f32 a)")
	for _, c := range []struct {
		params []check.Param
		sizes  []int
		want   string
	}{{read, nil, "f4"}, {read, []int{4}, "f4"}, {read, []int{8}, "?8"}, {nil, []int{}, ""}, {nil, nil, "unknown"}} {
		if got := brief(withSizes(c.params, c.sizes)); got != c.want {
			t.Errorf("%+v: got %q", c, got)
		}
	}
}

func TestCUDASourceTellsWhatPTXHides(t *testing.T) {
	const plain = `extern "C" __global__ void k(const float *__restrict__ p, float x, unsigned int n, float2 v) {}`
	read := readParams("(.param .b64 a, .param .b32 b, .param .b32 c, .param .align 8 .b8 d[8])")
	for _, c := range []struct{ source, option, want string }{
		{plain, "", "i8 f4 i4 f8"},
		{"// __global__ void k(int a)\n__global__ void kk(int a) {}" + plain, "", "i8 f4 i4 f8"},
		{"__global__ void __launch_bounds__(64) k(double a, real b, int32_t c, integers d) {}", "", "d8 ?4 i4 ?8"},
		{"#define float int\n" + plain, "", "?8 ?4 i4 f8"},
		{plain, "-Dfloat2=int2", "i8 f4 i4 ?8"},
		{"#if A\n" + plain + "\n#else\n" + plain + "\n#endif", "", "?8 ?4 ?4 ?8"},
		{"__global__ void k(float *p, MORE) {}", "", "?8 ?4 ?4 ?8"},
		{"", "", "?8 ?4 ?4 ?8"},
	} {
		if got := brief(withSourceTypes(read, "k", c.source, []string{c.option})); got != c.want {
			t.Errorf("%+v: got %q", c, got)
		}
	}
}
