package main

import (
	_ "embed"
	"encoding/binary"
	"math"
	"slices"

	"github.com/residency/residency/device"
	"github.com/residency/residency/examples/support/backend"
	"github.com/residency/residency/examples/support/blas"
	"github.com/residency/residency/task"
)

//go:embed kernels.cl
var kernels string

const cuBLAS = "cuBLAS"

// A headLayout is the struct heads of kernels.cl.
type headLayout struct{ queries, keys, size, position int32 }

// newProgram returns the kernels for a device, and what makes their products.
func newProgram(info device.Info) (p *task.Program, library string) {
	source := backend.Source(kernels, map[string]device.Func{
		"widen": widen, "rmsnorm": rmsnorm, "product": product, "rope": rope, "score": score, "attend": attend, "gate": gate,
	})
	found, err := blas.Find(info.NativeAPI)
	if err != nil || found.Name != cuBLAS { // CLBlast has no types of 16 bits
		return task.NewProgram(source), "its own kernel"
	}
	source.Native = map[string][]device.Native{"product": {found.Gemm(func(c *device.Call) blas.Product {
		typ := [...]blas.Type{blas.Float32, blas.Float16, blas.BFloat16}[integer(c, 3)]
		return blas.Product{M: 1, N: integer(c, 6), K: integer(c, 4), Type: typ, Float32C: true, TransposeB: true, Add: integer(c, 5) != 0}
	})}}
	return task.NewProgram(source), cuBLAS
}

// The rest of this file is kernels.cl in Go, for sim.

func floats(c *device.Call, arg int) []float32 { return device.Slice[float32](c, arg) }

func integer(c *device.Call, arg int) int { return int(device.Scalar[int32](c, arg)) }

func heads(c *device.Call, arg int) (queries, keys, size, position int) {
	h := device.Slice[headLayout](c, arg)[0]
	return int(h.queries), int(h.keys), int(h.size), int(h.position)
}

// at returns element i of w.
func (t dtype) at(w []byte, i int) float32 {
	if t == float32Type {
		return math.Float32frombits(binary.LittleEndian.Uint32(w[4*i:]))
	}
	bits := uint32(binary.LittleEndian.Uint16(w[2*i:]))
	switch sign := bits >> 15 << 31; {
	case t == bfloat16Type:
		return math.Float32frombits(bits << 16)
	case bits&0x7c00 == 0x7c00: // an infinity, or not a number
		return math.Float32frombits(sign | 0x7f800000 | bits&0x3ff<<13)
	default: // the factor mends the exponent's bias, of small numbers too
		return math.Float32frombits(sign|bits&0x7fff<<13) * 0x1p112
	}
}

func dot(a, b []float32) (sum float32) {
	for i, x := range a {
		sum += x * b[i]
	}
	return sum
}

func sqrt(x float32) float32 { return float32(math.Sqrt(float64(x))) }
func exp(x float32) float32  { return float32(math.Exp(float64(x))) }

func widen(c *device.Call) error {
	for y, i := floats(c, 0), 0; i < len(y); i++ {
		y[i] = dtype(integer(c, 2)).at(c.Args[1], i)
	}
	return nil
}

func rmsnorm(c *device.Call) error {
	y, x := floats(c, 0), floats(c, 1)
	scale := sqrt(dot(x, x)/float32(len(x)) + device.Scalar[float32](c, 4))
	for i := range y {
		y[i] = x[i] / scale * dtype(integer(c, 3)).at(c.Args[2], i)
	}
	return nil
}

func product(c *device.Call) error {
	y, x, typ := floats(c, 0), floats(c, 1), dtype(integer(c, 3))
	if integer(c, 5) == 0 {
		clear(y)
	}
	for row := range y {
		var sum float32
		for i, v := range x {
			sum += typ.at(c.Args[2], row*len(x)+i) * v
		}
		y[row] += sum
	}
	return nil
}

func rope(c *device.Call) error {
	row, k := floats(c, 1), floats(c, 2)
	_, _, size, position := heads(c, 5)
	copy(row, k)
	copy(row[len(k):], floats(c, 3))
	cos, sin := floats(c, 4)[position*size:], floats(c, 4)[position*size+size/2:]
	for _, all := range [...][]float32{floats(c, 0), row[:len(k)]} {
		for head := range slices.Chunk(all, size) {
			for i := range size / 2 {
				a, b := head[i], head[i+size/2]
				head[i], head[i+size/2] = a*cos[i]-b*sin[i], b*cos[i]+a*sin[i]
			}
		}
	}
	return nil
}

func score(c *device.Call) error {
	queries, keys, size, position := heads(c, 3)
	for i := range integer(c, 4) {
		head, at := i/(position+1), i%(position+1)
		floats(c, 0)[i] = dot(floats(c, 1)[head*size:][:size], floats(c, 2)[(at*2*keys+head/(queries/keys))*size:]) / sqrt(float32(size))
	}
	return nil
}

func attend(c *device.Call) error {
	queries, keys, size, position := heads(c, 3)
	for y, i := floats(c, 0), 0; i < len(y); i++ {
		head := i / size
		scores, values := floats(c, 1)[head*(position+1):][:position+1], floats(c, 2)[(keys+head/(queries/keys))*size+i%size:]
		var total, sum float32
		most := slices.Max(scores)
		for at, s := range scores {
			share := exp(s - most)
			total, sum = total+share, sum+share*values[at*2*keys*size]
		}
		y[i] = sum / total
	}
	return nil
}

func gate(c *device.Call) error {
	y := floats(c, 0)
	for i, up := range floats(c, 1) {
		y[i] = y[i] / (1 + exp(-y[i])) * up
	}
	return nil
}
