package cumem_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/residency/residency/device"
	td "github.com/residency/residency/internal/testdev"
)

func TestArgumentsThatTheKernelWouldMisreadAreRefused(t *testing.T) {
	const (
		typed = ".entry values(.param .u64 p, .param .u8 a, .param .u64 b, .param .u16 c, .param .f32 d, .param .u32 e) {}"
		bits  = ".entry values(.param .b64 p, .param .b8 a, .param .b64 b, .param .b16 c, .param .b32 d, .param .b32 e) {}"
		cuda  = `extern "C" __global__ void values(long long *p, char a, long long b, short c, float d, int e) {}`
	)
	for driver, flags := range map[string][]string{"new driver": nil, "old driver": {"-DOLD_DRIVER"}} {
		t.Run(driver, func(t *testing.T) {
			d := open(t, newStandIn(t, flags...).devices[0])
			right := []device.Arg{
				{Mem: td.Upload(t, d, make([]byte, 40)), Size: 40},
				device.Value(int8(1)), device.Value(int64(1)), device.Value(uint16(1)), device.Value(float32(1)), device.Value(int32(1)),
			}
			with := func(i int, a device.Arg) []device.Arg { return slices.Replace(slices.Clone(right), i, i+1, a) }
			for _, c := range []struct {
				ptx, cuda string
				args      []device.Arg
				refusal   string
			}{
				{typed, "", right, ""},
				{typed, "", with(4, device.Arg{Value: make([]byte, 4)}), ""},
				{typed, "", with(2, right[0]), ""},
				{typed, "", right[:5], "takes 6 arguments, not 5"},
				{typed, "", with(4, right[5]), "argument 4 of kernel values: it takes 4 bytes of .f32, but was given a value of 4 bytes (int32)"},
				{typed, "", with(4, device.Arg{Local: 4}), "given local memory"},
				{typed, "", with(5, right[4]), "(float32)"},
				{typed, "", with(5, right[2]), "(int64)"},
				{typed, "", with(0, device.Value(1.0)), "(float64)"},
				{bits, "", right, ""},
				{bits, "", with(4, device.Value(1.0)), "(float64)"},
				{bits, cuda, right, ""},
				{bits, cuda, with(4, right[5]), "it takes float, but"},
			} {
				k := td.Must(td.Must(d.Build(device.Source{PTX: c.ptx, CUDA: c.cuda}))(t).Kernel("values"))(t)
				_, err := d.Queue().Launch(device.Launch{Kernel: k, Global: [3]int{1}, Args: c.args})
				if c.refusal == "" {
					td.OK(t, err)
				} else if td.Is(t, c.refusal, err, device.ErrInvalid); !strings.Contains(fmt.Sprint(err), c.refusal) {
					t.Errorf("error %v lacks %q", err, c.refusal)
				}
			}
		})
	}
}
