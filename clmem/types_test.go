package clmem_test

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/residency/residency/clmem"
	"github.com/residency/residency/device"
	td "github.com/residency/residency/internal/testdev"
)

func array(size int, of reflect.Kind) device.Arg {
	return device.Arg{Value: make([]byte, size), Type: of}
}

func refuses(t *testing.T, d device.Device, l device.Launch, want string) {
	t.Helper()
	_, err := d.Queue().Launch(l)
	if td.Is(t, want, err, device.ErrInvalid); !strings.Contains(fmt.Sprint(err), want) {
		t.Errorf("error %v lacks %q", err, want)
	}
}

func TestValuesOfTheWrongTypeAreRefused(t *testing.T) {
	type args = []device.Arg
	i32, u32, f32 := device.Value(int32(2)), device.Value(uint32(2)), device.Value(float32(2))
	i64, f64, c64 := device.Value(int64(2)), device.Value(2.0), device.Value(complex64(2))
	params := []struct {
		declared, named string
		right, wrong    args
	}{
		{"float", "float", args{f32, array(4, reflect.Uint8), array(4, reflect.Invalid)}, args{i32, u32, f64}},
		{"const unsigned int", "", args{i32, u32}, args{f32, i64, array(2, reflect.Uint8)}},
		{"long", "long", args{i64, device.Value(uint64(2))}, args{f64, c64, i32}},
		{"uchar4", "uchar4", args{u32, array(4, reflect.Uint8)}, args{f32}},
		{"float2", "float2", args{c64, array(8, reflect.Float32)}, args{f64, i64, array(8, reflect.Int32)}},
		{"float3", "float3", args{array(16, reflect.Float32)}, args{array(12, reflect.Float32)}},
		{"real", "real (float)", args{f32}, args{i32, f64}},
		{"place", "place (int4)", args{array(16, reflect.Uint32)}, args{array(16, reflect.Float32), i32}},
		{"enum mode", "enum mode", args{i32, u32}, args{i64}},
		{"pair", "pair (8 bytes)", args{i64, c64, array(8, reflect.Struct)}, args{i32, array(12, reflect.Struct)}},
		{"struct big", "struct big (300 bytes)", args{array(300, reflect.Struct)}, args{array(44, reflect.Struct)}},
	}
	text := `typedef float real; typedef int4 place; enum mode { on }; typedef struct { float a; int b; } pair;
		struct big { int a[75]; }; __kernel void k(__global int *p`
	right := args{{}}
	for i, p := range params {
		text, right = fmt.Sprintf("%s, %s a%d", text, p.declared, i), append(right, p.right[0])
	}
	d := open(t)
	program := td.Must(d.Build(device.Source{OpenCL: text + ") {}"}))(t)
	for form, k := range bothForms(t, d, program) {
		t.Run(form, func(t *testing.T) {
			for i, p := range params {
				l := device.Launch{Kernel: k, Global: [3]int{1}, Args: slices.Clone(right)}
				for _, l.Args[i+1] = range p.right {
					td.OK(t, td.Must(d.Queue().Launch(l))(t).Wait(t.Context()))
				}
				for _, l.Args[i+1] = range p.wrong {
					refuses(t, d, l, fmt.Sprintf("argument %d of kernel k: it takes %s", i+1, p.named))
				}
			}
		})
	}
}

func TestTypedefIsResolvedThoughAMacroHidesItsType(t *testing.T) {
	d := open(t)
	k := kernel(t, d, device.Source{OpenCL: "#define int float\ntypedef int real; __kernel void k(real x) {}"}, "k")
	td.Must(d.Queue().Launch(device.Launch{Kernel: k, Global: [3]int{1}, Args: []device.Arg{device.Value(float32(1))}}))(t)
	refuses(t, d, device.Launch{Kernel: k, Global: [3]int{1}, Args: []device.Arg{device.Value(int32(1))}}, "real (float)")
}

// withoutTypes returns a binary of source as releases wrote it before headers had types.
func withoutTypes(t *testing.T, d *clmem.Device, bare []byte) []byte {
	t.Helper()
	saved := string(td.Must(d.Binary(td.Must(d.Build(device.Source{OpenCL: source}))(t)))(t))
	_, maker, _ := strings.Cut(saved, `{"Maker":"`)
	maker, _, _ = strings.Cut(maker, `"`)
	body := append([]byte(`{"Maker":"`+maker+`","Params":{"add":["memory","a value","local memory"],"group":["memory"]}}`+"\n"), bare...)
	return append(binary.LittleEndian.AppendUint32([]byte("residency clmem 1\n"), crc32.ChecksumIEEE(body)), body...)
}

func TestBinaryWhoseHeaderHasNoTypesLoads(t *testing.T) {
	d := open(t)
	old := withoutTypes(t, d, td.Must(d.BareBinary(td.Must(d.Build(device.Source{OpenCL: source}))(t)))(t))
	adds(t, d, device.Source{OpenCLBinary: old})
	adds(t, d, device.Source{OpenCLBinary: old, OpenCL: "#error the binary comes first"})
	l := add(kernel(t, d, device.Source{OpenCLBinary: old}, "add"), device.Value(uint64(8)), 2)
	refuses(t, d, l, "takes memory as argument 0")
}

func TestSourceDescribesABinaryThatDoesNot(t *testing.T) {
	const withEmpty = source + "\n__kernel void empty(void) {}"
	d := open(t)
	bare := td.Must(d.BareBinary(td.Must(d.Build(device.Source{OpenCL: withEmpty}))(t)))(t)
	for name, old := range map[string][]byte{"no header": bare, "no types": withoutTypes(t, d, bare)} {
		t.Run(name, func(t *testing.T) {
			given := device.Source{OpenCLBinary: old, OpenCL: withEmpty}
			savedAgain := device.Source{OpenCLBinary: td.Must(d.Binary(td.Must(d.Build(given))(t)))(t)}
			for _, src := range []device.Source{given, savedAgain} {
				adds(t, d, src)
				l := add(kernel(t, d, src, "add"), device.Arg{}, 2)
				l.Args[1] = device.Value(2.0)
				refuses(t, d, l, "but was given a value of 8 bytes (float64)")
				l.Args[0] = l.Args[1]
				refuses(t, d, l, "takes memory as argument 0")
				td.Must(d.Queue().Launch(device.Launch{Kernel: kernel(t, d, src, "empty"), Global: [3]int{1}}))(t)
			}
		})
	}
}

func TestNativeCallFailsOnAScalarOfAnotherType(t *testing.T) {
	d := open(t)
	k := kernel(t, d, nativeSource(func(c *clmem.Call) error {
		t.Errorf("an int32 was read as the float32 %v", device.Scalar[float32](&c.Call, 0))
		return nil
	}), "f")
	e := td.Must(d.Queue().Launch(device.Launch{Kernel: k, Args: []device.Arg{device.Value(int32(2))}}))(t)
	td.Is(t, "Wait", e.Wait(t.Context()), device.ErrInvalid)
}
