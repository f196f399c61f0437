package blas

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"testing"

	"github.com/residency/residency/device"
	td "github.com/residency/residency/examples/support/testdev"
)

// A rig runs products on one device, which takes its library from Find.
type rig struct {
	dev     device.Device
	kernel  device.Kernel
	product Product // of the launch under way
}

func newRig(t *testing.T, dev device.Device, variable string) *rig {
	lib, err := Find(dev.Info().NativeAPI)
	if errors.Is(err, device.ErrNoDriver) && os.Getenv(variable) != "1" {
		t.Skipf("%v (set %s=1 to fail instead)", err, variable)
	}
	td.OK(t, err)
	r := &rig{dev: dev}
	form := lib.Gemm(func(*device.Call) Product { return r.product })
	r.kernel = td.Must(td.Must(dev.Build(device.Source{Native: map[string][]device.Native{"gemm": {form}}}))(t).Kernel("gemm"))(t)
	return r
}

// run puts C, A and B at offsets in one allocation, and returns the event's error. If there
// is none, C must then be want and the rest unchanged.
func (r *rig) run(t *testing.T, p Product, want []byte, matrices ...[]byte) error {
	t.Helper()
	var all []byte
	var args []device.Arg
	align := int(r.dev.Info().Align)
	for _, m := range matrices {
		all = append(all, td.Pattern(align-len(all)%align, 1)...)
		args, all = append(args, device.Arg{Offset: int64(len(all)), Size: int64(len(m))}), append(all, m...)
	}
	mem := td.Upload(t, r.dev, all)
	for i := range args {
		args[i].Mem = mem
	}
	r.product = p
	err := td.Must(r.dev.Queue().Launch(device.Launch{Kernel: r.kernel, Args: args}))(t).Wait(t.Context())
	if err == nil {
		copy(all[args[0].Offset:], want)
	}
	td.Holds(t, r.dev, mem, all)
	return err
}

// encode stores numbers that the type holds exactly.
func encode(typ Type, xs ...float32) (b []byte) {
	for _, x := range xs {
		switch bits := math.Float32bits(x); {
		case typ.Size() == 4:
			b = binary.NativeEndian.AppendUint32(b, bits)
		case typ == BFloat16 || x == 0:
			b = binary.NativeEndian.AppendUint16(b, uint16(bits>>16))
		default:
			b = binary.NativeEndian.AppendUint16(b, uint16(bits>>16&0x8000|(bits>>23&0xFF-112)<<10|bits>>13&0x3FF))
		}
	}
	return b
}

// multiply checks p on small whole numbers, with gap unused elements after each row.
func (r *rig) multiply(t *testing.T, p Product, gap int) {
	rng := rand.New(rand.NewPCG(1, 2))
	random := func(rows, cols int) ([]float32, int) {
		xs := make([]float32, rows*(cols+gap))
		for i := range xs {
			xs[i] = float32(rng.IntN(5) - 2)
		}
		return xs, cols + gap
	}
	c, pitchC := random(p.M, p.N)
	a, pitchA := random(p.M, p.K)
	b, pitchB := random(p.K, p.N)
	alongK, alongN := pitchB, 1
	if p.TransposeB {
		b, pitchB = random(p.N, p.K)
		alongK, alongN = 1, pitchB
	}
	if gap > 0 {
		p.PitchC, p.PitchA, p.PitchB = pitchC, pitchA, pitchB
	}
	ofC, want := p.Type, append([]float32(nil), c...)
	if p.Float32C {
		ofC = Float32
	}
	for i := range p.M {
		for j := range p.N {
			at := i*pitchC + j
			if !p.Add {
				want[at], c[at] = 0, float32(math.NaN())
			}
			for k := range p.K {
				want[at] += a[i*pitchA+k] * b[k*alongK+j*alongN]
			}
		}
	}
	td.OK(t, r.run(t, p, encode(ofC, want...), encode(ofC, c...), encode(p.Type, a...), encode(p.Type, b...)))
}

func (r *rig) check(t *testing.T, types ...Type) {
	for _, typ := range types {
		for gap, p := range []Product{{}, {Add: true}, {TransposeB: true, Float32C: true}} {
			p.M, p.N, p.K, p.Type = 5, 7, 11, typ
			t.Run(fmt.Sprint(p), func(t *testing.T) { r.multiply(t, p, gap) })
		}
	}
	four := make([]byte, 16)
	for _, p := range []Product{
		{}, {M: 2, N: 2, K: 3}, {M: 2, N: 2, K: 2, PitchA: 1}, {M: 2, N: 2, K: 2, PitchC: 3}, {M: 1, N: 1, K: 1, Type: 9},
		{M: 1, N: 8, K: 1, Type: Float16, Float32C: true}, {M: math.MaxInt, N: math.MaxInt, K: math.MaxInt},
	} {
		td.Is(t, fmt.Sprint(p), r.run(t, p, nil, four, four, four), device.ErrInvalid)
	}
	td.Is(t, "two arguments", r.run(t, Product{M: 1, N: 1, K: 1}, nil, four, four), device.ErrInvalid)
}

func TestCLBlast(t *testing.T) {
	r := newRig(t, td.OpenCL(t, 1)[0], "RESIDENCY_REQUIRE_OPENCL")
	r.check(t, Float32, TF32)
	one := encode(BFloat16, 1)
	td.Is(t, "bfloat16", r.run(t, Product{M: 1, N: 1, K: 1, Type: BFloat16}, nil, one, one, one), errors.ErrUnsupported)
}

func checkCuBLAS(t *testing.T) *rig {
	r := newRig(t, td.CUDA(t, 1)[0], "RESIDENCY_REQUIRE_CUDA")
	r.check(t, Float32, TF32, Float16, BFloat16)

	xt := td.Must(NewXt(64))(t)
	c := make([]float32, 4)
	td.OK(t, xt.Multiply(c, []float32{1, 2, 3, 4}, []float32{5, 6, 7, 8}, 2))
	td.Same(t, encode(Float32, c...), encode(Float32, 19, 22, 43, 50))
	td.Is(t, "short slices", xt.Multiply(c, c, c, 3), device.ErrInvalid)
	td.OK(t, xt.Close())
	return r
}

func TestCuBLASOnGPU(t *testing.T) { checkCuBLAS(t) }

func TestCuBLASStandIn(t *testing.T) {
	if !td.OnStandIns(t) {
		return
	}
	r := checkCuBLAS(t)
	const fine = 1 + 1.0/4096 // the stand-in always rounds TF32, where cuBLAS only may
	for typ, want := range map[Type]float32{Float32: fine, TF32: 1} {
		td.OK(t, r.run(t, Product{M: 1, N: 1, K: 1, Type: typ}, encode(typ, want), encode(typ, 0), encode(typ, fine), encode(typ, 1)))
	}
	_, err := NewXt(0)
	if call := new(device.CallError); !errors.As(err, &call) || call.Call != "cublasXtSetBlockDim" || !errors.Is(err, device.ErrInvalid) {
		t.Errorf("a block of no elements: got error %v", err)
	}
}

func TestOtherDevicesHaveNoLibrary(t *testing.T) {
	_, err := Find("sim")
	td.Is(t, "Find", err, device.ErrNoDriver)
}
