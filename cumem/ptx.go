package cumem

import (
	"regexp"
	"strconv"
	"strings"

	"github.com/residency/residency/internal/check"
)

// demands are what a kernel's PTX asks of its launches. They are read from the text,
// as the driver has no call that gives the required block.
type demands struct {
	block   [3]int // from .reqntid, or zeros
	cluster [3]int // blocks, from .reqnctapercluster, or zeros
	opaque  string // the type of a parameter that no device.Arg suits
}

var (
	commentOrString = regexp.MustCompile(`(?s)//[^\n]*|/\*.*?\*/|"[^"\n]*"`)
	// A kernel's name, parameters and directives. Only a pragma has a semicolon before the body.
	entry      = regexp.MustCompile(`\.entry\s+([\w$%]+)\s*(\([^)]*\))?((?:\.pragma[\s,]*;|[^{;])*)\{`)
	directive  = regexp.MustCompile(`\.(reqntid|reqnctapercluster)\s+(\w+(?:\s*,\s*\w+){0,2})`)
	opaqueType = regexp.MustCompile(`\.(?:tex|sampler|surf)ref\b`)
)

// A declaration is what PTX says about a kernel.
type declaration struct {
	demands
	params []check.Param // nil if they could not be read
}

// readDeclarations describes each kernel in PTX that the driver has accepted.
func readDeclarations(ptx string) map[string]declaration {
	all := map[string]declaration{}
	for _, e := range entry.FindAllStringSubmatch(commentOrString.ReplaceAllString(ptx, " "), -1) {
		d := demands{opaque: opaqueType.FindString(e[2])}
		for _, found := range directive.FindAllStringSubmatch(e[3], -1) {
			if found[1] == "reqntid" {
				d.block = readSides(found[2])
			} else {
				d.cluster = readSides(found[2])
			}
		}
		all[e[1]] = declaration{d, readParams(e[2])}
	}
	return all
}

// readSides reads up to three numbers. It returns zeros for anything else, which leaves
// the driver to judge.
func readSides(list string) [3]int {
	sides := [3]int{1, 1, 1}
	for i, text := range strings.Split(list, ",") {
		n, err := strconv.ParseInt(strings.TrimSuffix(strings.TrimSpace(text), "U"), 0, 32)
		if err != nil || n <= 0 {
			return [3]int{}
		}
		sides[i] = int(n)
	}
	return sides
}
