package cumem

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/residency/residency/internal/check"
	"github.com/residency/residency/internal/number"
)

// This file finds the types of a kernel's parameters. The driver tells only their sizes, and only
// from CUDA 12.4 on. It reads whatever bytes it is given, and reads on past the last argument.

// ptxParam matches a declaration such as ".param .align 8 .b8 name[16]", and gives its class,
// its bits and its length.
var ptxParam = regexp.MustCompile(`^\s*\.param\s*(?:\.align\s+\w+\s*)?\.([usbf])(8|16|32|64|128)\b` +
	`(?:\s*\.(?:ptr|global|shared|const|local|align\s+\w+))*\s+[\w$%]+\s*(?:\[\s*([1-9]\d*)\s*\])?\s*$`)

// readParams reads the list of an entry's parameters. It returns nil unless it understands all.
func readParams(list string) []check.Param {
	params := []check.Param{}
	if list = strings.Trim(list, "() \t\r\n"); list == "" {
		return params
	}
	for text := range strings.SplitSeq(list, ",") {
		found := ptxParam.FindStringSubmatch(text)
		if found == nil {
			return nil
		}
		bits, _ := strconv.Atoi(found[2]) // the pattern admits only numbers
		length, _ := strconv.Atoi(found[3])
		name := "." + found[1] + found[2]
		p := check.Param{Size: bits / 8 * max(length, 1), Class: ptxClass(name)}
		p.Type = fmt.Sprintf("%d bytes of %s", p.Size, name)
		params = append(params, p)
	}
	return params
}

func ptxClass(name string) number.Class {
	switch {
	case name == ".f32":
		return number.Float32
	case name == ".f64":
		return number.Float64
	case name[1] == 'b': // compilers write it for structs and vectors, and some for floats too
		return number.Unknown
	}
	return number.Integer
}

// withSizes returns params if they agree with the driver's sizes, or if it tells none.
func withSizes(params []check.Param, sizes []int) []check.Param {
	if sizes == nil || params != nil && slices.EqualFunc(params, sizes, func(p check.Param, size int) bool { return p.Size == size }) {
		return params
	}
	params = make([]check.Param, len(sizes))
	for i, size := range sizes {
		params[i] = check.Param{Type: fmt.Sprint(size, " bytes"), Size: size}
	}
	return params
}

var (
	cQualifier = regexp.MustCompile(`\b(?:const|volatile|__restrict__|__restrict|__grid_constant__)\b`)
	// A declaration of a pointer, or of one of CUDA's scalars or vectors. It gives the type.
	cParam = regexp.MustCompile(`^\s*([\w:\s]+\*[\s*]*|(?:float|double)[1-4]?\s|` +
		`(?:(?:(?:un)?signed|u?(?:char|short|int|long|longlong)[1-4]?|size_t|u?int\d+_t)\s+)+)\s*\w+\s*$`)
	cWord = regexp.MustCompile(`\w+`)
)

// withSourceTypes adds what the CUDA C says about a kernel to params, which have their sizes.
//
// It is no compiler. It passes over a kernel that is declared twice, as under #if, and over a
// type that is not CUDA's own or that a macro may have changed.
func withSourceTypes(params []check.Param, kernel, source string, options []string) []check.Param {
	if !strings.Contains(source, kernel) {
		return params
	}
	source = commentOrString.ReplaceAllString(source, " ")
	declaration := regexp.MustCompile(`\b__global__\b[^;{}]*?\b` + regexp.QuoteMeta(kernel) + `\s*\(([^()]*)\)`)
	found := declaration.FindAllStringSubmatch(source, 2)
	if len(found) != 1 || strings.Count(found[0][1], ",")+1 != len(params) {
		return params
	}
	isMacro := func(word string) bool {
		return regexp.MustCompile(`(?:#\s*define\s+|-D\s*|--define-macro[=\s]+)` + word + `\b`).MatchString(source + " " + strings.Join(options, " "))
	}
	params = slices.Clone(params)
	for i, text := range strings.Split(found[0][1], ",") {
		declared := cParam.FindStringSubmatch(cQualifier.ReplaceAllString(text, " "))
		if declared == nil || slices.ContainsFunc(cWord.FindAllString(declared[1], -1), isMacro) {
			continue
		}
		name := strings.Join(strings.Fields(declared[1]), " ")
		// Where the compiled code says otherwise, it is right.
		if class := cClass(name); params[i].Class.Suits(class) {
			params[i].Type, params[i].Class = name, class
		}
	}
	return params
}

func cClass(name string) number.Class {
	switch {
	case strings.Contains(name, "*"):
		return number.Integer
	case strings.HasPrefix(name, "float"):
		return number.Float32
	case strings.HasPrefix(name, "double"):
		return number.Float64
	}
	return number.Integer
}
