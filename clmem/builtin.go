package clmem

import (
	"fmt"
	"strings"

	"github.com/residency/residency/internal/number"
)

// A builtin is one of OpenCL C's scalar or vector types.
type builtin struct {
	name      string
	size      int
	class     number.Class
	extension string // without which the compiler lacks the type, or empty
}

var builtins = withVectors([]builtin{
	{"char", 1, number.Integer, ""}, {"uchar", 1, number.Integer, ""},
	{"short", 2, number.Integer, ""}, {"ushort", 2, number.Integer, ""},
	{"int", 4, number.Integer, ""}, {"uint", 4, number.Integer, ""},
	{"long", 8, number.Integer, ""}, {"ulong", 8, number.Integer, ""},
	{"half", 2, number.Integer, "cl_khr_fp16"},
	{"float", 4, number.Float32, ""},
	{"double", 8, number.Float64, "cl_khr_fp64"},
})

func withVectors(scalars []builtin) []builtin {
	all := scalars
	for _, b := range scalars {
		for _, n := range []int{2, 3, 4, 8, 16} {
			room := n + n%2 // a vector of three takes the room of four
			all = append(all, builtin{fmt.Sprint(b.name, n), b.size * room, b.class, b.extension})
		}
	}
	return all
}

// builtinNamed returns the zero builtin if the name is not that of one.
func builtinNamed(name string) builtin {
	name = strings.Replace(name, "unsigned ", "u", 1)
	for _, b := range builtins {
		if b.name == name {
			return b
		}
	}
	return builtin{}
}
